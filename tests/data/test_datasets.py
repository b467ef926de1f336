import gzip
import hashlib
import http.server
import os
import socket
import subprocess
import sys
import threading
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fixtures.memory import traced

from minidl.data import (
    DownloadError,
    download,
    load_fashion_mnist,
    load_mnist,
    load_mnist_sample,
    load_shakespeare,
    one_hot,
    write_idx,
)
from minidl.data.datasets import FILES
from minidl.data.download import MIRRORS

FULL_DATA = os.environ.get("MINIDL_DATA")
PIXELS = np.random.default_rng(0).integers(0, 256, (8, 28, 28), np.uint8)
ARRAYS = (PIXELS[:5], np.uint8([5, 0, 4, 1, 9]), PIXELS[5:], np.uint8([7, 2, 1]))
KERAS = dict(zip(["x_train", "y_train", "x_test", "y_test"], ARRAYS, strict=True))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty data folder, and no mirrors but those that a test adds."""
    monkeypatch.setenv("MINIDL_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "MIRRORS", {dataset: [] for dataset in MIRRORS})
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    for name, array in zip(FILES, ARRAYS, strict=True):
        write_idx(tmp_path / "published" / name, array)
    return tmp_path / "published"


def assert_is_the_data(data, dtype="float32"):
    for (x, y), pixels, labels in zip(data, ARRAYS[::2], ARRAYS[1::2], strict=True):
        np.testing.assert_array_equal(x, pixels[..., None].astype(dtype) / 255, strict=True)
        np.testing.assert_array_equal(y, labels.astype(np.int64), strict=True)


@pytest.mark.parametrize("dtype", ["float32", np.float64])
def test_images_are_pixels_over_255_in_the_chosen_type(folder, dtype):
    assert_is_the_data(load_mnist(folder, dtype=dtype), dtype)


def test_an_integer_dtype_is_refused():
    with pytest.raises(ValueError, match="float type"):
        load_mnist(dtype="uint8")


def test_the_sample_loads_in_little_more_memory_than_its_result():
    with traced() as memory:
        (x, y), (x_test, y_test) = load_mnist_sample()
    assert (x.shape, x_test.shape) == ((10_000, 28, 28, 1), (2000, 28, 28, 1))
    assert (x.min(), x.max(), y[0], y_test[0]) == (0, 1, 5, 7)
    assert memory.peak < x.nbytes + x_test.nbytes + 4_000_000


@pytest.mark.skipif(not (FULL_DATA and Path(FULL_DATA, "mnist", FILES[0]).exists()), reason="needs all of MNIST")
def test_the_sample_is_a_regular_part_of_mnist():
    for full, sample, step in zip(load_mnist(FULL_DATA), load_mnist_sample(), (6, 5), strict=True):
        assert np.array_equal(full[0][::step], sample[0]) and np.array_equal(full[1][::step], sample[1])


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(
    "layout",
    ["{dash}", "{dash}.gz", "{dot}", "{upper}.GZ", "{dash}/{dot}", "mnist/{dash}.gz", "MNIST/raw/{dash}", "raw/{dash}"],
)
def test_every_layout_gives_the_same_arrays(folder, tmp_path, layout, zipped):
    for name in FILES:
        dash, content = name.removesuffix(".gz"), (folder / name).read_bytes()
        path = tmp_path / "mine" / layout.format(dash=dash, dot=dash.replace("-idx", ".idx"), upper=dash.upper())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if zipped else gzip.decompress(content))
    assert_is_the_data(load_mnist(str(tmp_path / "mine")))


@pytest.mark.parametrize("suffix", [".xz", ".bz2"])
def test_files_in_other_packings_are_found(tmp_path, suffix):
    for name, array in zip(FILES, ARRAYS, strict=True):
        write_idx((tmp_path / name).with_suffix(suffix), array)
    assert_is_the_data(load_mnist(tmp_path))


def test_the_two_data_sets_are_never_confused(folder, cache):
    cache.mkdir()
    folder.rename(cache / "FashionMNIST")
    assert_is_the_data(load_fashion_mnist(cache))
    with pytest.raises(ValueError, match="lacks"):
        load_mnist(cache)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_keras_archive_gives_the_same_arrays(tmp_path, save):
    save(tmp_path / "mnist.npz", **{key: np.asfortranarray(array) for key, array in KERAS.items()})
    assert_is_the_data(load_mnist(tmp_path / "mnist.npz"))
    assert_is_the_data(load_mnist(tmp_path))


@pytest.mark.parametrize(
    ("arrays", "cause"), [({"x": PIXELS}, "x_train"), ({**KERAS, "y_test": np.array([None])}, "allow_pickle")]
)
def test_other_archives_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "mnist.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        load_mnist(tmp_path)


def test_an_archive_that_declares_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "mnist.npz", "w") as archive, archive.open("x_train.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(ValueError, match="past the limit"):
        load_mnist(tmp_path)


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        (FILES[0], ARRAYS[1], "swapped"),
        (FILES[1], ARRAYS[0], "swapped"),
        (FILES[1], ARRAYS[3], "has 3 labels"),
        (FILES[2], ARRAYS[2] / 255, "uint8 images"),
        (FILES[3], [7, 2, 10], "0 to 9"),
    ],
)
def test_the_wrong_array_is_refused(folder, name, array, cause):
    write_idx(folder / name, array)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load_mnist(folder)


@pytest.mark.parametrize("name", FILES)
def test_half_a_file_is_refused(folder, name):
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(ValueError, match=f"{name} is cut short"):
        load_mnist(folder)


class Mirror(http.server.BaseHTTPRequestHandler):
    """Serves `/<behaviour>/<file>`."""

    def do_GET(self):
        _, behaviour, name = self.path.split("/")
        self.server.requests.append(name)
        content = (self.server.folder / name).read_bytes()
        if behaviour == "missing":
            return self.send_error(404)
        if behaviour == "silent":
            return self.server.finished.wait()
        self.send_response(200)
        if behaviour in ("good", "broken"):
            self.send_header("Content-Length", len(content))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write({"good": content, "broken": content[:20]}.get(behaviour, b"<html>"))
            while behaviour in ("trickle", "endless") and not self.server.finished.wait(0.01):
                self.wfile.write(bytes(1 if behaviour == "trickle" else 2**16))

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(folder, monkeypatch):
    """Point both data sets at loopback mirrors with the given behaviours, and return the list of requests."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.folder, server.requests, server.finished = folder, [], threading.Event()
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    (folder / "input.txt").write_bytes(b"Exit, pursued\nby a bear.")
    hashes = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in folder.iterdir()}
    monkeypatch.setattr(download, "SHA256", dict.fromkeys(download.MIRRORS, hashes))
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100_000)

    def serve(*behaviours):
        for mirrors in download.MIRRORS.values():
            mirrors[:] = [f"http://127.0.0.1:{server.server_port}/{behaviour}/" for behaviour in behaviours]
        return server.requests

    yield serve
    server.finished.set()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(("load", "dataset"), [(load_mnist, "mnist"), (load_fashion_mnist, "fashion-mnist")])
def test_only_missing_files_are_downloaded(serve, cache, load, dataset):
    requests = serve("good")
    assert_is_the_data(load())
    assert_is_the_data(load())
    (cache / dataset / FILES[2]).unlink()
    assert_is_the_data(load())
    assert requests == [*FILES, FILES[2]]


@pytest.mark.parametrize("on_screen", [True, False])
def test_progress_shows_only_on_a_screen(serve, monkeypatch, capsys, on_screen):
    serve("good")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_screen)
    assert_is_the_data(load_mnist())
    assert ("100%" in capsys.readouterr().err) == on_screen


def test_shakespeare_is_verified_and_downloaded_once(serve, cache):
    serve("page")
    with pytest.raises(DownloadError, match=r"SHA-256\nPut input\.txt in .*shakespeare"):
        load_shakespeare()
    requests = serve("good")
    assert load_shakespeare() == load_shakespeare() == "Exit, pursued\nby a bear."
    assert requests == ["input.txt"] * 2


def test_shakespeare_saved_on_windows_is_the_same_text(cache):
    (cache / "shakespeare").mkdir(parents=True)
    (cache / "shakespeare/input.txt").write_bytes(b"\xef\xbb\xbfFirst Citizen:\r\nSpeak.")
    assert load_shakespeare() == "First Citizen:\nSpeak."


def test_mirrors_are_tried_in_turn_and_a_failed_one_is_dropped(serve):
    requests = serve("missing", "broken", "page", "good")
    assert_is_the_data(load_mnist())
    assert requests == [FILES[0]] * 3 + list(FILES)


@pytest.mark.parametrize(
    ("behaviour", "cause"),
    [
        ("missing", "404"),
        ("broken", "IncompleteRead"),
        ("page", "SHA-256"),
        ("endless", "limit"),
        ("silent", "stalled"),
        ("trickle", "stalled"),
    ],
)
def test_a_failed_download_caches_nothing_and_says_what_to_do(serve, cache, monkeypatch, behaviour, cause):
    if cause in ("stalled", "limit"):
        monkeypatch.setattr(download, "PATIENCE_SECONDS", 0.3)
    serve(behaviour)
    with pytest.raises(DownloadError, match=cause) as refusal:
        load_mnist()
    assert f"Put {', '.join(FILES)} in {cache / 'mnist'}" in str(refusal.value)
    assert not cache.exists()


@pytest.mark.parametrize(("delay", "cause"), [(0, "no such host"), (3, "stalled")])
def test_a_name_lookup_that_fails_or_hangs_is_given_up(serve, monkeypatch, delay, cause):
    def look_up(*args):
        threading.Event().wait(delay)
        raise socket.gaierror("no such host")

    serve("good")
    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(download, "PATIENCE_SECONDS", 1)
    with pytest.raises(DownloadError, match=cause):
        load_mnist()


def test_every_data_set_is_first_sought_over_https():
    assert all(mirrors[0].startswith("https://") for mirrors in MIRRORS.values())


def test_a_download_where_no_thread_can_start_says_what_to_do(serve, monkeypatch):
    def start(thread):
        raise RuntimeError("can't start new thread")

    serve("good")
    monkeypatch.setattr(threading.Thread, "start", start)
    with pytest.raises(DownloadError, match=r"can't start new thread\nPut "):
        load_mnist()


@pytest.mark.parametrize(("place", "cause"), [("typo", "does not exist"), (".", "lacks"), (FILES[0], "is a file")])
def test_a_wrong_path_never_downloads(serve, folder, place, cause):
    requests = serve("good")
    (folder / FILES[3]).unlink()
    with pytest.raises(ValueError, match=cause):
        load_mnist(folder / place)
    assert not requests


def test_reading_from_disk_imports_no_downloader_and_no_pillow():
    script = "import sys, minidl.data as d; d.load_mnist_sample(); print({'pooch', 'PIL'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize("labels", [[1, 0], [1.0, 0.0], [True, False], [[1], [0]], np.uint8([1, 0])])
def test_one_hot(labels):
    np.testing.assert_array_equal(one_hot(labels), np.float32([[0, 1], [1, 0]]), strict=True)
    np.testing.assert_array_equal(one_hot(labels, 3, "float64"), np.eye(3)[[1, 0]], strict=True)


@pytest.mark.parametrize("labels", [[-1], [1.5], [3], [np.nan], [np.inf], ["cat"], [[0, 1]], 1])
def test_one_hot_refuses_what_is_no_class_number(labels):
    with pytest.raises(ValueError, match="numbers"):
        one_hot(labels, classes=3)
