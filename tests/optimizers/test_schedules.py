"""Schedules, alone and as `fit` follows them. `test_parity.py` holds them against PyTorch's."""

import numpy as np
import pytest

from minidl import SGD, CosineDecay, Dense, MeanAbsoluteError, OneCycle, Sequential, StepDecay


def climber(schedule):
    """A model whose bias has a gradient of -1 on `climb`'s data, and so adds up the rates."""
    return Sequential([Dense(1)], loss=MeanAbsoluteError(), optimizer=SGD(schedule), seed=0)


def climb(model, epochs, batch_size=4):
    model.fit(np.zeros((10, 1)), np.full(10, 100), epochs=epochs, batch_size=batch_size, verbose=False)
    return model.get_weights()[1].item()


@pytest.mark.parametrize("cls", [StepDecay, CosineDecay, OneCycle])
def test_fit_follows_a_schedule_in_epochs_across_calls(backend, cls):
    model, in_steps = climber(cls(0.1, epochs=4)), cls(0.1, steps=12)  # the short batch is a step too
    assert climb(model, 1) == pytest.approx(sum(map(in_steps, range(3))), rel=1e-5)
    assert climb(model, 3) == pytest.approx(sum(map(in_steps, range(12))), rel=1e-5)


def test_another_batch_size_keeps_the_share_that_is_done():
    model = climber(CosineDecay(0.1, epochs=2))
    halfway = climb(model, 1, batch_size=5)
    rest = sum(map(CosineDecay(0.1, steps=10), range(5, 10)))
    assert climb(model, 1, batch_size=2) - halfway == pytest.approx(rest, rel=1e-5)


@pytest.mark.parametrize("cls", [CosineDecay, OneCycle])
def test_spent_schedule_is_refused_until_a_rate_is_assigned(cls):
    model = climber(cls(0.1, epochs=2))
    reached = climb(model, 2)
    with pytest.raises(ValueError, match="run its course"):
        climb(model, 1)
    model.optimizer.lr = 1.0
    assert climb(model, 1) == pytest.approx(reached + 3)


def test_fit_ends_when_the_rate_has_run_down_and_says_so(backend, capsys):
    model = climber(CosineDecay(0.1, epochs=2))
    climb(model, 10)
    assert model.history.epochs == 2 and "fit ended after epoch 2" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="run its course"):
        model.train_step([[0]], [1])


def test_a_schedule_that_rises_again_is_not_cut_short():
    class Triangle(CosineDecay):
        def rate(self, step, length):
            return self.lr * (step % length) / length

    model = climber(Triangle(0.1, epochs=1))
    climb(model, 3)
    assert model.history.epochs == 3


def test_one_optimizer_keeps_each_models_place_on_the_schedule(backend):
    first, second, alone = (climber(StepDecay(0.1, epochs=1)) for _ in range(3))
    second.optimizer = first.optimizer
    for _ in range(2):
        assert climb(first, 1) == climb(second, 1) == climb(alone, 1)


def test_freezing_the_longest_trained_layer_does_not_rewind_the_schedule():
    old = climber(StepDecay(0.1, epochs=1))
    climb(old, 3)
    old.trainable = False
    model = Sequential([old, Dense(1)], loss=old.loss, optimizer=old.optimizer)
    climb(model, 1), climb(model, 1)
    assert model.optimizer._minidl.position == 15


@pytest.mark.parametrize("steps", [1, 2, 3, 4, 7, 100])
@pytest.mark.parametrize("warmup", [0, 0.3, 0.99])
def test_one_cycle_rises_falls_and_stays_down(steps, warmup):
    rates = np.array([OneCycle(2.0, warmup=warmup, steps=steps)(step) for step in range(steps + 3)])
    top = rates.argmax()
    assert (np.diff(rates[: top + 1]) > 0).all() and (np.diff(rates[top:]) <= 0).all()
    assert rates[top] <= 2 and (rates[top] > 1 or steps == 2)  # two steps can straddle the peak
    assert rates[-1] == rates[-2] == pytest.approx(2 / 250_000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CosineDecay(0.1), "epochs= or steps="),
        (lambda: CosineDecay(0.1, epochs=1, steps=1), "not both"),
        (lambda: CosineDecay(0.1, epochs=0), "epochs must be"),
        (lambda: CosineDecay(0.1, steps=2.5), "steps must be"),
        (lambda: CosineDecay(float("nan"), steps=2), "lr must be"),
        (lambda: StepDecay(0.1, factor=2, steps=2), "factor must be"),
        (lambda: OneCycle(0, steps=2), "peak must be"),
        (lambda: OneCycle(0.1, warmup=30, steps=2), "warmup must be"),
        (lambda: climber(CosineDecay(0.1, epochs=2)).train_step([[0]], [1]), "give it steps="),
    ],
)
def test_bad_setting_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
