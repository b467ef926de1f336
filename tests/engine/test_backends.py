"""Choosing a back end, and what must hold on any processor, number of threads or kind of process."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
from fixtures.memory import traced
from threadpoolctl import threadpool_info, threadpool_limits

import minidl
from minidl import (
    GELU,
    SGD,
    AvgPool2D,
    BatchNorm,
    Conv2D,
    CosineDecay,
    CrossEntropy,
    Dense,
    Dropout,
    Embedding,
    Flatten,
    Layer,
    MaxPool2D,
    RandomShift,
    ReLU,
    Sequential,
    Softmax,
    Tanh,
)

NETWORKS = {
    "in lanes": lambda: [RandomShift(1), Conv2D(24, 3), ReLU(), MaxPool2D(2), Flatten(), Dropout(0.2)],
    "whole batches": lambda: [Conv2D(12, 3, padding="same"), BatchNorm(), GELU(), AvgPool2D(4), Flatten()],
    "chunks in chunks": lambda: [Conv2D(24, 3), Tanh(), Conv2D(24, 3), AvgPool2D(4), Flatten()],  # by Winograd
    "dense": lambda: [Flatten(), Dense(300), Tanh()],
}


def digits(count=600):
    x, y = minidl.data.load_mnist_sample()[0]
    return x[:count], y[:count]


def trained(network, count=300, batch_size=128):
    model = Sequential([*NETWORKS[network](), Dense(10), Softmax()], seed=0)
    optimizer = SGD(CosineDecay(0.05, epochs=1), momentum=0.9, clip_norm=2)
    model.fit(*digits(count), loss=CrossEntropy(), optimizer=optimizer, batch_size=batch_size, verbose=False)
    return model


def run_python(code, cwd=None, **environment):
    folders = [str(Path(__file__).parents[1] / name) for name in ("", "engine", "fast")]
    prelude = f"import sys; sys.path += {folders!r}\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture
def copied_package(tmp_path):
    shutil.copytree(Path(minidl.__file__).parent, tmp_path / "minidl", ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path / "minidl"


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "cuda")
    with pytest.raises(ValueError, match="numpy or numba"):
        Sequential([ReLU()]).predict([[1]])


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize(
    ("count", "batch_size"), [(300, 128), (400, None), pytest.param(3000, None, marks=pytest.mark.slow)]
)
def test_the_back_ends_train_alike(network, count, batch_size, monkeypatch):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    weights = []
    for name in ("numpy", "numba"):
        monkeypatch.setenv("MINIDL_BACKEND", name)
        weights.append(trained(network, count, batch_size).get_weights())
    for plain, compiled in zip(*weights, strict=True):
        np.testing.assert_allclose(compiled, plain, atol=1e-4)


@pytest.mark.parametrize("network", NETWORKS)
def test_the_kernels_give_the_same_bits_on_any_number_of_threads(network, monkeypatch):
    sharing = pytest.importorskip("minidl.fast.sharing", exc_type=ImportError)
    monkeypatch.setenv("MINIDL_BACKEND", "numba")
    weights = []
    for threads in (1, 2, 5):
        monkeypatch.setattr(sharing, "thread_count", lambda threads=threads: threads)
        weights.append(np.concatenate(trained(network).get_weights(), axis=None))
    np.testing.assert_array_equal(weights[1:], [weights[0]] * 2)


@pytest.mark.parametrize("limit", [1, 2])
def test_thread_settings_are_left_as_they_were(backend, limit):
    trained("in lanes")  # so that every library is loaded
    with threadpool_limits(limit):
        before = threadpool_info()
        trained("in lanes").predict(digits()[0])
        assert threadpool_info() == before


@pytest.mark.parametrize("value", [np.asfortranarray, np.float64, np.ndarray.tolist])
def test_an_assigned_value_is_used_whatever_kind_of_array_it_is(backend, value):
    model = Sequential([Dense(3)], input_shape=(2,))
    model.predict([[1, 1]])
    model[0].weights.value = value(np.arange(6, dtype=np.float32).reshape(2, 3))
    outputs = model.predict([[1, 10]])
    assert outputs.tolist() == [[30, 41, 52]] and outputs.dtype == np.float32
    model[0].bias.value = np.zeros(2)
    with pytest.raises(ValueError, match="shape"):
        model.predict([[1, 10]])


def test_a_bad_index_is_refused_wherever_the_embedding_stands(backend):
    for front in ([], [Flatten()], [ReLU()], [Sequential([Flatten()])]):
        with pytest.raises(ValueError, match="from 0 to 4"):
            Sequential([*front, Embedding(5, 2)]).predict([[1, 5]])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_and_a_thread_that_outlives_the_main_one_train_alike(backend):
    done = run_python("""
        import os, threading
        from test_backends import trained

        def report():
            print(trained("in lanes").get_weights()[0].sum(), flush=True)

        report()
        if os.fork() == 0:
            report()
            os._exit(0)
        os.wait()
        threading.Thread(target=lambda: (threading.main_thread().join(), report())).start()
    """)
    first, *others = done.stdout.split()
    assert others == [first, first]


def test_everything_works_with_the_fast_folder_deleted(copied_package):
    shutil.rmtree(copied_package / "fast")
    code = "import minidl, test_backends; test_backends.trained('in lanes'); print(minidl.backend(), minidl.__file__)"
    output = run_python(code, cwd=copied_package.parent, MINIDL_BACKEND="").stdout
    assert output.startswith("numpy") and str(copied_package) in output


@pytest.mark.slow
@pytest.mark.parametrize("features", ["+sse2", "+sse2,+avx,+avx2,+fma"])
def test_kernels_for_narrower_processors_compile_once_outside_the_install_folder(features, copied_package, tmp_path):
    pytest.importorskip("minidl.fast", exc_type=ImportError)
    binding = pytest.importorskip("llvmlite.binding")
    if not all(binding.get_host_cpu_features().get(name[1:]) for name in features.split(",")):
        pytest.skip("this processor cannot run them")
    (copied_package / "fast" / "__pycache__").touch()  # a file in the way stops even root from writing there
    environment = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features, "MINIDL_BACKEND": "numba"}
    environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_CACHE_DIR": ""}
    code = """
        import test_kernels as t
        for test in (t.test_matrix_product, t.test_convolution, t.test_formulas_with_broadcasting_and_sums):
            test()
    """
    assert run_python("import conftest\n" + textwrap.dedent(code), tmp_path, **environment).stderr.count("compil") == 1
    assert run_python("import test_backends as t; t.trained('dense')", tmp_path, **environment).stderr == ""


class Centre(Layer):
    """Mixes rows, and widens float32 to float64 in one pass, as a careless layer might."""

    def __init__(self, widens="neither"):
        self.widens = widens

    def forward(self, x, ctx):
        return (x - x.mean(axis=0)).astype(np.float64 if self.widens == "forward" else np.float32)

    def backward(self, grad, ctx):
        return (grad - grad.mean(axis=0)).astype(np.float64 if self.widens == "backward" else np.float32)


@pytest.mark.parametrize("widens", ["forward", "backward"])
def test_a_layer_that_changes_the_dtype_between_convolutions_gets_the_same_gradients(backend, widens):
    def gradients(widens):
        layers = [Conv2D(3, 3), Centre(widens), Conv2D(4, 3), Centre(), Flatten(), Dense(10), Softmax()]
        return Sequential(layers, seed=0).gradients(*digits(8), loss=CrossEntropy())

    for got, wanted in zip(gradients(widens), gradients("neither"), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_only_the_layer_that_mixes_rows_holds_them_all(backend):
    x, y = digits(4000)
    layers = [Conv2D(16, 3), ReLU(), MaxPool2D(13), Flatten(), Centre(), Dense(10), Softmax()]
    model = Sequential(layers, seed=0, loss=CrossEntropy())
    features = model[:4].predict(x)
    expected = Sequential(layers[5:]).predict(features - features.mean(axis=0))
    with traced() as memory:
        outputs, figures = model.predict(x), model.evaluate(x, y)
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    assert figures["loss"] == pytest.approx(CrossEntropy()(expected, y)[0], rel=1e-5)
    one_chunk_a_core = (os.cpu_count() or 1) * 20e6
    assert memory.peak < max(4000 * 26 * 26 * 16 * 4 / 2, one_chunk_a_core)  # half of the convolution's whole output


def test_a_loss_that_rewrites_cross_entropy_still_gets_probabilities(backend):
    class Brier(CrossEntropy):
        def rows(self, outputs, targets):
            error = outputs - (targets == np.arange(outputs.shape[1]))
            return (error**2).sum(axis=1), 2 * error

    assert Sequential([Softmax()]).evaluate([[7, 7]], [0], loss=Brier())["loss"] == 0.5
