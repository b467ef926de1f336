"""What `fit` computes, and what it survives."""

import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
from fixtures.memory import traced
from fixtures.models import classifier, fit, snapshot, stateful, table, weights

import minidl as md
from minidl.engine import chunks

pytestmark = pytest.mark.usefixtures("backend")
X, Y = table()


class Spy(md.Layer):
    """Passes rows through, and notes the first feature of those that it trains on."""

    def __init__(self):
        self.batches = []

    def forward(self, x, ctx):
        if ctx.training:
            self.batches.append(x[:, 0].tolist())
        return x

    def backward(self, grad, ctx):
        return grad


def identity(loss):
    return md.Sequential([md.Dense(1, weight_init="ones")], loss=loss, optimizer=md.SGD(0))


def test_it_learns_and_keeps_its_history():
    model = classifier()
    first, second = fit(model, epochs=20, validation_data=(X, Y)), fit(model, epochs=2)
    assert list(first) == ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert first["val_accuracy"][-1] > 0.9 and second.epochs == 2
    assert model.history["loss"] == first["loss"] + second["loss"]
    assert np.isnan(model.history["val_loss"][20:]).all()


def test_targets_never_broadcast():
    assert identity(md.MeanSquaredError()).evaluate([[1], [2]], [1, 2]) == {"loss": 0}


def test_figures_are_over_rows_and_not_batches():
    model, data = identity(md.MeanAbsoluteError()), ([[10], [10], [1]], [0, 0, 0])
    history = fit(model, data, batch_size=2, shuffle=False, metrics=[lambda y, out: np.median(out)])
    assert history == {"loss": [7], "lambda": [10]}
    assert model.evaluate(*data, batch_size=2) == {"loss": 7, "lambda": 10}
    assert model.evaluate(*data, sample_weight=[1, 0, 8])["loss"] == 2


def test_a_weight_counts_as_repeating_the_row():
    counts, weighted, repeated = np.arange(48) % 3, classifier(), classifier()
    fit(weighted, batch_size=None, sample_weight=counts, epochs=3)
    fit(repeated, (X.repeat(counts, axis=0), Y.repeat(counts)), batch_size=None, epochs=3)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-5)


def test_extreme_logits_give_their_real_loss():
    nested = md.Sequential([md.Sequential([md.Softmax()])], loss=md.CrossEntropy())
    assert nested.evaluate([[1000, 0]], [1])["loss"] == 1000
    assert nested.evaluate([[0, np.log(1e-43)]], [1])["loss"] == pytest.approx(-np.log(1e-43))
    binary = md.Sequential([md.Sigmoid()], loss=md.BinaryCrossEntropy())
    assert binary.evaluate([[1000], [-1000]], [False, False]) == {"loss": 500, "accuracy": 0.5}


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


FORMS = {
    "lists": lambda a: a.tolist(),
    "floats": lambda a: a.astype(float),
    "column": lambda a: a.reshape(len(a), -1),
    "read-only": read_only,
    "strided": lambda a: a.repeat(2, axis=0)[::2],
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(a.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_array_gives_the_same_bits(form, shuffle):
    plain, other, x, y = stateful(), stateful(), form(X.copy()), form(Y.copy())
    fit(plain, shuffle=shuffle), fit(other, (x, y), shuffle=shuffle)
    assert snapshot(other) == snapshot(plain)
    assert other.evaluate(x, y) == plain.evaluate(X, Y)
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(np.ravel(y), Y)


def test_integers_do_not_wrap_around():
    small = np.array([[0], [200]], np.uint8)
    assert md.Sequential([], loss=md.MeanSquaredError()).evaluate(small, small[::-1]) == {"loss": 40_000}


def test_unscaled_pixels_get_a_warning_at_the_callers_line():
    model, pixels = classifier(), np.arange(192).reshape(48, 4) % 2 * 255
    fit(model, (pixels / 255, Y))
    with pytest.warns(UserWarning, match="0 to 255.*0 to 1") as caught:
        model.predict(pixels.astype(np.uint8))
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        model.predict(pixels / 200)


def test_dataframes_are_matched_by_name(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(X, columns=list("abcd")).assign(constant=7, flag=X[:, 0] > 0)
    targets = pandas.DataFrame({"p": X[:, 0], "q": -X[:, 1]})
    model = md.Sequential([md.Standardize(), md.Dense(2)], loss=md.Huber(), optimizer=md.Adam())
    fit(model, (frame, targets))
    model.save(tmp_path / "model")
    for each in (model, md.load(tmp_path / "model")):
        assert each.evaluate(frame.iloc[:, ::-1], targets[["q", "p"]]) == model.evaluate(frame, targets)
        with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
            each.predict(frame.drop(columns="b"))
    assert np.isfinite(model.predict(frame)).all()
    with pytest.raises(ValueError, match=r"x\[3, 0\] \(row 3, column 'a'\) is nan"):
        model.predict(frame.assign(a=pandas.array([1, 2, 3, None] * 12, "Int64")))


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_validation_split_is_fixed_and_saved(shuffle, tmp_path):
    def trained_rows(model):
        fit(model, (np.arange(50)[:, None], np.arange(50) // 25), validation_split=0.2, shuffle=shuffle)
        rows = {row for batch in model[0].batches for row in batch}
        model[0].batches.clear()
        return rows

    model = md.Sequential([Spy(), md.Standardize(), classifier()], seed=0, loss=md.CrossEntropy())
    model.optimizer = md.Adam()
    rows = trained_rows(model)
    assert len(rows) == 40 and (rows == set(range(40))) != shuffle
    assert model[1].mean.value == pytest.approx(np.mean(list(rows)))
    model.save(tmp_path / "model")
    assert trained_rows(model) == rows == trained_rows(md.load(tmp_path / "model"))


@pytest.mark.parametrize(("lr_scale", "sizes"), [(1, [17]), (0, [16, 1])])
def test_a_lone_row_joins_the_batch_before_for_batch_norm(lr_scale, sizes):
    model = classifier(Spy(), md.BatchNorm(lr_scale=lr_scale))
    fit(model, table(17))
    assert [len(batch) for batch in model[1].batches] == sizes


def test_batch_norm_is_sound_after_five_steps():
    x = table(500)[0] * 5 + 100
    model = md.Sequential([md.BatchNorm()], seed=0, loss=md.Huber(), optimizer=md.SGD(0))
    fit(model, (x, x), batch_size=100)
    outputs = model.predict(x)
    np.testing.assert_allclose([outputs.mean(0), outputs.std(0) - 1], 0, atol=0.02)


def test_divergence_names_the_step_and_keeps_the_weights_from_before_it():
    def model():
        return md.Sequential([md.Dense(4)], seed=0, loss=md.MeanSquaredError(), optimizer=md.SGD(50))

    fitted, stepped = model(), model()
    with pytest.raises(md.DivergenceError) as caught:
        fit(fitted, (X, X), epochs=99, shuffle=False)
    with pytest.raises(md.DivergenceError):
        for step in range(300):
            stepped.train_step(*[X[step % 3 * 16 :][:16]] * 2)
    assert f"epoch {step // 3 + 1}, step {step % 3 + 1}:" in str(caught.value)
    assert fitted.optimizer.steps == step and all(np.isfinite(w).all() for w in fitted.get_weights())
    np.testing.assert_allclose(fitted.get_weights()[0], stepped.get_weights()[0], rtol=1e-3)


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_is_raised_between_steps():
    class Interrupt(Spy):
        def backward(self, grad, ctx):
            if len(self.batches) == 8:
                os.kill(os.getpid(), signal.SIGINT)
            return grad

    model, reference = classifier(Interrupt()), classifier(Spy())
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(model, epochs=50, shuffle=False)
    finally:
        assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert model.optimizer.steps == len(model[1].batches) in (8, 9) and model.history.epochs in (2, 3)
    for step in range(model.optimizer.steps):
        reference.train_step(X[step % 3 * 16 :][:16], Y[step % 3 * 16 :][:16])
    np.testing.assert_allclose(model.predict(X), reference.predict(X), atol=1e-6)
    assert fit(model).epochs == 1


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_does_not_wait_for_a_long_validation():
    def batches():
        yield X, Y
        os.kill(os.getpid(), signal.SIGINT)
        yield X, Y
        pytest.fail("the validation went on")

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            fit(classifier(), validation_data=batches())
    finally:
        signal.signal(signal.SIGINT, earlier)


def test_fit_runs_outside_the_main_thread():
    model = classifier()
    thread = threading.Thread(target=fit, args=[model])
    thread.start(), thread.join()
    assert model.history.epochs == 1


def test_the_seed_alone_decides_and_global_state_is_untouched():
    np.random.seed(1)
    before, lazy = repr(np.random.get_state()), classifier(md.Dropout(0.5))
    fit(lazy, validation_split=0.2), fit(classifier(md.Dropout(0.5), seed=None))
    assert repr(np.random.get_state()) == before
    np.random.seed(2)
    eager, other = classifier(md.Dropout(0.5), input_shape=4), classifier(md.Dropout(0.5), seed=1)
    fit(eager, validation_split=0.2), fit(other, validation_split=0.2)
    assert snapshot(eager) == snapshot(lazy) and weights(other) != weights(lazy)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_chunks_give_what_the_whole_batch_does(dtype, monkeypatch):
    class RowSpy(Spy):
        rowwise = True

    def trained(*extra):
        model = classifier(md.Dropout(0.3), md.Dropout(0.2), *extra, dtype=dtype, optimizer=md.SGD(0.5))
        fit(model, table(300), batch_size=200, epochs=2, sample_weight=np.arange(300))
        return model

    whole = trained()
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 1)
    for chunked in (trained(), trained(RowSpy())):
        np.testing.assert_allclose(chunked.predict(X), whole.predict(X), atol=100 * np.finfo(dtype).eps)
        assert chunked.rng.bit_generator.state == whole.rng.bit_generator.state


def test_what_is_not_rowwise_is_never_split(monkeypatch):
    sizes = []

    class Centre(md.ReLU):
        def forward(self, x, ctx):
            return super().forward(x - x.mean(axis=0), ctx)

    class ByRows(md.Huber):
        def rows(self, outputs, targets):
            sizes.append(len(outputs))
            return super().rows(outputs, targets)

    class Whole(md.Loss):
        def __call__(self, outputs, targets):
            sizes.append(len(outputs))
            return md.Huber()(outputs, targets)

    monkeypatch.setattr(chunks, "CHUNK_VALUES", 1)
    x, y = table(300)
    np.testing.assert_array_equal(md.Sequential([Centre()]).predict(x), np.maximum(x - x.mean(axis=0), 0))
    spied = classifier(Spy())
    fit(spied, (x, y), batch_size=None)
    assert [len(batch) for batch in spied[1].batches] == [300]
    for loss in (ByRows(), Whole()):
        model = md.Sequential([md.Dense(4)], loss=loss, optimizer=md.SGD())
        fit(model, (x, x), batch_size=None), model.evaluate(x, x)
    assert sizes == [300] * 4


@pytest.mark.parametrize("batch_size", [256, None])
@pytest.mark.parametrize("dtype", ["float32", pytest.param("uint8", marks=pytest.mark.slow)])
def test_a_memory_map_is_never_copied(dtype, batch_size, tmp_path):
    rows = 40_000 // np.dtype(dtype).itemsize
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (rows, 2048))[::7] = 1
    x, y = np.load(tmp_path / "x.npy", mmap_mode="r"), np.arange(rows) % 3
    model = md.Sequential([md.Standardize(), classifier()], loss=md.CrossEntropy(), optimizer=md.SGD())
    fit(model, (x[:64], y[:64]))
    with traced() as memory:
        fit(model, (x, y), batch_size=batch_size, validation_split=0.1)
        model.evaluate(x, y), model.predict(x)
    assert memory.peak < x.nbytes / 2


SHOW = """
import minidl as md
def écart(y, outputs): return 1.0
model = md.Sequential([md.Dense(1)], loss=md.Huber(), optimizer=md.SGD(), dtype="float64")
model.fit([[1]], [1], epochs=500, metrics=[écart])
"""


def test_progress_in_a_pipe_is_a_few_plain_lines():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", SHOW], capture_output=True, check=True, env=environment)
    lines = done.stdout.decode("ascii").splitlines()
    assert len(lines) == 50 and "s left" in lines[0] and lines[-1].startswith("epoch 500/500  loss")
    assert not done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_progress_on_a_terminal_has_a_bar(encoding, monkeypatch):
    pty, termios = pytest.importorskip("pty"), pytest.importorskip("termios")
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with open(terminal, "w", encoding=encoding) as stream, open(screen, "rb", buffering=0) as reader:
        monkeypatch.setattr(sys, "stdout", stream)
        fit(classifier(), epochs=2, verbose=True)
        print("end", flush=True)
        monkeypatch.undo()
        shown = b""
        while b"end" not in shown:
            shown += reader.read(4096)
    assert b"%|" in shown and b" so far, " in shown and b"epoch 2/2" in shown


def test_quiet_is_quiet_and_no_console_is_no_crash(capsys, monkeypatch):
    fit(classifier())
    assert not capsys.readouterr().out
    monkeypatch.setattr(sys, "stdout", None)
    assert fit(classifier(), verbose=True).epochs == 1
