"""Streams that have no end, reuse a buffer or reshuffle, and the batches in which a model is validated."""

import itertools

import numpy as np
import pytest
from fixtures.models import classifier, table, weights

import minidl as md

X, Y = table(40)
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 40, 8)]


def trained_on(batches):
    model = classifier()
    for batch in batches:
        model.train_step(*batch)
    return model


def test_generators_may_fill_the_same_buffer(backend):
    x, y = np.empty_like(X[:8]), np.empty_like(Y[:8])

    def filling(batches):
        for x[...], y[...] in batches:
            yield x, y

    model = classifier()
    history = model.fit(filling(BATCHES[:3]), validation_data=filling(BATCHES[3:]), verbose=False)
    assert weights(model) == weights(trained_on(BATCHES[:3]))
    assert history["val_loss"] == pytest.approx([model.evaluate(X[24:], Y[24:])["loss"]])


@pytest.mark.parametrize("stream", [itertools.cycle, list])
def test_a_stream_goes_on_from_epoch_to_epoch(backend, stream):
    model, counts = classifier(), {"epochs": 3, "steps_per_epoch": 3, "validation_steps": 1}
    history = model.fit(stream(BATCHES), validation_data=stream(BATCHES), **counts, verbose=False)
    assert weights(model) == weights(trained_on((BATCHES * 2)[:9]))
    last_scored = BATCHES[0 if stream is list else 2]
    assert history["val_loss"][2] == pytest.approx(model.evaluate(*last_scored)["loss"])


def test_a_stream_of_unknown_length_has_its_batches_counted(capsys):
    classifier().fit(itertools.islice(itertools.cycle(BATCHES), 100))
    assert "100 batches of x so far. If it has no end, give steps_per_epoch=." in capsys.readouterr().out


def test_a_dataset_that_reshuffles_hears_of_each_epochs_end():
    class Dataset(list):
        def on_epoch_end(self):
            self.append(self.pop(0))

    model, held_out = classifier(), Dataset(BATCHES)
    model.fit(Dataset(BATCHES[:3]), validation_data=held_out, epochs=2, verbose=False)
    assert weights(model) == weights(trained_on(BATCHES[i] for i in (0, 1, 2, 1, 2, 0)))
    assert held_out[0] is BATCHES[2]


def test_rows_that_meet_are_validated_in_batches_of_the_training_size(backend, own_registry):
    class RowsMet(md.Loss):
        def rows(self, outputs, targets):
            return 0 * outputs[:, 0] + len(outputs)

    model = md.Sequential([md.Dense(1)], loss=RowsMet(), optimizer=md.SGD(0.1))
    history = model.fit(X, Y, batch_size=8, validation_data=(X, Y), verbose=False)
    assert history["loss"] == history["val_loss"] == [8]


def test_a_layer_that_promised_nothing_is_validated_in_batches_too(backend, own_registry):
    class Plain(md.Layer):
        def forward(self, x, ctx):
            sizes.append(len(x))
            return x

    sizes, model = [], classifier(Plain())
    history = model.fit(X, Y, batch_size=8, validation_data=(X, Y), verbose=False)
    assert max(sizes) == 8
    assert history["val_loss"] == pytest.approx([model.evaluate(X, Y)["loss"]])
