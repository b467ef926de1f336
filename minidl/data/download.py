"""Where the data sets are published, and a verified download that does not keep anyone waiting."""

import sys
import tempfile
import threading
from pathlib import Path

from minidl.support.files import write_atomically

PATIENCE_SECONDS = 4.0
MAX_DOWNLOAD_BYTES = 2**26
MIRRORS = {
    "mnist": ["https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"],
    "fashion-mnist": [
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ],
    "shakespeare": ["https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/"],
}
SHA256 = {
    "mnist": {
        "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    },
    "fashion-mnist": {
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    },
    "shakespeare": {"input.txt": "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"},
}


class DownloadError(OSError):
    """A data set is not on this machine and could not be downloaded.

    The message says what went wrong with each mirror, and which files to put in which folder.
    """


def download(dataset: str, names: list[str], folder: Path) -> None:
    """Save the named files in `folder`, moving on to the next mirror whenever one fails."""
    missing, failures = list(names), []
    for mirror in MIRRORS[dataset]:
        try:
            while missing:
                write_atomically(folder / missing[0], _fetch(mirror + missing[0], SHA256[dataset][missing[0]]))
                del missing[0]
            return
        except (OSError, RuntimeError) as error:  # the latter where no thread can start
            failures.append(f"  {mirror}: {error}\n")
    raise DownloadError(
        f"Could not download {dataset}.\n{''.join(failures)}"
        f"Put {', '.join(missing)} in {folder}, or set MINIDL_DATA to a folder whose {dataset}/ holds the data."
    )


def _fetch(url: str, sha256: str) -> bytes:
    import pooch

    errors: list[str] = []
    on_screen = bool(sys.stderr and sys.stderr.isatty())
    downloader = pooch.HTTPDownloader(progressbar=on_screen, chunk_size=8192, timeout=2 * PATIENCE_SECONDS)

    def receive() -> None:
        try:
            downloader(url, file, None)
        except BaseException as error:
            while error.__context__:  # the innermost error is the one in plain words
                error = error.__context__
            errors.append(str(error))

    # A socket's timeout covers neither a stalled name lookup nor a trickle, so the transfer runs in a
    # thread that can be left behind. Closing the file ends it at its next write.
    with tempfile.TemporaryDirectory() as scratch, Path(scratch, "draft").open("w+b") as file:
        thread, size = threading.Thread(target=receive, daemon=True), 0
        thread.start()
        thread.join(PATIENCE_SECONDS)
        while thread.is_alive() and size < file.tell() <= MAX_DOWNLOAD_BYTES:
            size = file.tell()
            thread.join(PATIENCE_SECONDS)
        if file.tell() > MAX_DOWNLOAD_BYTES:
            raise OSError(f"past the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
        if thread.is_alive() or errors:
            raise OSError(errors[0] if errors else f"stalled for {PATIENCE_SECONDS:g} seconds")
        if pooch.file_hash(file.name) != sha256:
            raise OSError("arrived with the wrong SHA-256")
        return Path(file.name).read_bytes()
