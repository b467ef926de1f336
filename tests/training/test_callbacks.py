"""The hooks of `fit`, early stopping and checkpoints."""

import contextlib

import pytest
from fixtures.models import classifier, fit, snapshot, stateful, table, weights

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")


class Script(md.Callback):
    """Dictates each epoch's validation loss. An exception among them is raised instead."""

    def __init__(self, *losses):
        self.losses = iter(losses)

    def on_epoch_end(self, model, epoch, figures):
        loss = next(self.losses)
        if isinstance(loss, BaseException):
            raise loss
        figures["val_loss"] = model.history["val_loss"][-1] = loss


def validated(model, epochs, *callbacks):
    return fit(model, epochs=epochs, validation_data=table(), callbacks=callbacks)


def test_hooks_run_in_order_and_epochs_carry_on():
    calls = []
    hooks = {
        name: lambda self, model, *args, name=name: calls.append((name[3:], *args[:1]))
        for name in vars(md.Callback)
        if name.startswith("on_")
    }
    watched, unwatched = stateful(), stateful()
    fit(watched), fit(watched, callbacks=[type("Log", (md.Callback,), hooks)()]), fit(unwatched, epochs=2)
    steps = [("step_end", step) for step in (1, 2, 3)]
    assert calls == [("fit_begin",), ("epoch_begin", 2), *steps, ("epoch_end", 2), ("fit_end",)]
    assert snapshot(watched) == snapshot(unwatched)


def test_a_callback_stops_training_within_an_epoch():
    class Stop(md.Callback):
        def on_step_end(self, model, step, loss):
            model.stop_training = model.optimizer.steps == 4

    model = classifier()
    assert fit(model, epochs=9, callbacks=[Stop()]).epochs == 2 and model.optimizer.steps == 4
    assert fit(model, epochs=2).epochs == 2


@pytest.mark.parametrize(
    ("losses", "patience", "epochs"),
    [
        ([1, 0.5, 0.9], 5, 3),
        ([1, 0.5, 0.5, float("nan"), 0.1], 2, 4),
        ([1, 0.5, 0.9, KeyboardInterrupt()], 5, 4),
        ([1, 0.5, OSError()], 5, 3),
    ],
)
def test_early_stopping_goes_back_however_training_ends(losses, patience, epochs):
    model, best, stopping = stateful(), stateful(), md.EarlyStopping(patience=patience)
    optimizer = model.optimizer
    with contextlib.suppress(KeyboardInterrupt, OSError):
        validated(model, len(losses), Script(*losses), stopping)
    assert (stopping.best_epoch, model.history.epochs) == (2, epochs) and model.optimizer is optimizer
    fit(best, epochs=2), fit(best), fit(model)
    assert snapshot(model) | {"history": None} == snapshot(best) | {"history": None}


def test_early_stopping_starts_afresh_in_each_fit_and_heeds_min_delta():
    model, stopping = classifier(), md.EarlyStopping(patience=1, min_delta=0.1)
    validated(model, 5, Script(1, 0.95), stopping)
    assert stopping.best_epoch == 1
    validated(model, 5, Script(9, 8, 8), stopping)
    assert stopping.best_epoch == 4


def test_a_monitor_knows_or_asks_which_way_is_better():
    def score(y, outputs):
        return 0.0

    model, stopping = classifier(), md.EarlyStopping(monitor="val_accuracy")
    accuracies = validated(model, 6, stopping)["val_accuracy"]
    assert model.evaluate(*table())["accuracy"] == max(accuracies) > accuracies[0]
    with pytest.raises(ValueError, match="mode="):
        fit(model, metrics=[score], callbacks=[md.EarlyStopping(monitor="score")])


def test_a_checkpoint_resumes_exactly(tmp_path):
    model, path = stateful(), tmp_path / "new folder" / "model.safetensors"
    fit(model, epochs=2, callbacks=[md.Checkpoint(path)])
    resumed = md.load(path)
    fit(model), fit(resumed)
    assert snapshot(resumed) == snapshot(model)


@pytest.mark.parametrize("monitor", ["val_loss", "loss", "val_accuracy"])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_better_file_is_never_replaced(monitor, resumed, tmp_path, capsys):
    def run(model, epochs):
        fit(model, epochs=epochs, validation_split=0.25, callbacks=[md.Checkpoint(path, True, monitor=monitor)])

    path, model = tmp_path / "best", classifier()
    run(model, 1)
    early = model.copy()
    run(model, 30)
    best = path.read_bytes()
    capsys.readouterr()
    run(early if resumed else classifier(seed=1), 1)
    assert path.read_bytes() == best
    assert [line.split()[:3] for line in capsys.readouterr().err.splitlines()] == [["minidl:", "kept", f"{path},"]]


def test_a_file_of_logits_is_compared_with_a_model_of_probabilities(tmp_path):
    path, logits = tmp_path / "best", classifier()[:-1]
    fit(logits, loss=md.CrossEntropy(from_logits=True), optimizer=md.Adam(0.02), epochs=30)
    logits.save(path)
    validated(classifier(), 1, md.Checkpoint(path, best_only=True))
    assert weights(md.load(path)) == weights(logits)


@pytest.mark.parametrize("task", ["other labels", "other columns", "damaged"])
def test_a_worse_or_unfitting_file_is_replaced(task, tmp_path):
    (x, y), model, checkpoint = table(), classifier(), md.Checkpoint(tmp_path / "best", best_only=True)
    validated(model, 30, checkpoint)
    if task == "damaged":
        checkpoint.path.write_bytes(b"")
    data, model = ((x[:, :3], y), classifier()) if task == "other columns" else ((x, (y + 1) % 3), model)
    history = fit(model, data, epochs=2, validation_data=data, callbacks=[checkpoint])
    assert md.load(checkpoint.path).evaluate(*data)["loss"] == min(history["val_loss"])


def test_a_whole_file_that_cannot_be_scored_here_is_not_replaced(tmp_path):
    classifier(type("Gone", (md.ReLU,), {"__module__": "gone"})(), input_shape=4).save(tmp_path / "best")
    del md.Layer.registry["gone:Gone"]
    with pytest.raises(ValueError, match=r"may be better.*Gone"):
        validated(classifier(), 1, md.Checkpoint(tmp_path / "best", best_only=True))


def test_a_checkpoint_that_could_not_be_saved_is_refused_before_training(tmp_path):
    class Apply(md.ReLU):
        def __init__(self, function):
            self.function = function

    model = classifier(Apply(abs))
    with pytest.raises(ValueError, match="'function' of Apply"):
        fit(model, callbacks=[md.Checkpoint(tmp_path / "model")])
    assert model.optimizer.steps == 0


@pytest.mark.parametrize("optimizer", [md.Adam, lambda: md.SGD(0.1, clip_norm=1e-3, weight_decay=0.1)])
def test_a_callback_reads_the_gradients_that_the_step_used(optimizer):
    class Compare(md.Callback):
        checked = 0

        def on_epoch_begin(self, model, epoch):
            self.expected = model.gradients(*table())

        def on_step_end(self, model, *_):
            for parameter, expected in zip(model.parameters(), self.expected, strict=True):
                assert expected.any() and parameter.grad == pytest.approx(expected, abs=1e-6)
            self.checked += 1

        on_epoch_end = on_step_end

    watched, unwatched, compare = classifier(optimizer=optimizer()), classifier(optimizer=optimizer()), Compare()
    fit(watched, batch_size=None, epochs=2, callbacks=[compare]), fit(unwatched, batch_size=None, epochs=2)
    assert compare.checked == 4 and snapshot(watched) == snapshot(unwatched)
    assert not any(parameter.grad.any() for parameter in watched.parameters())
