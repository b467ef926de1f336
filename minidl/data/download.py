"""Where the data sets are published, and a verified download that does not keep anyone waiting."""

import io
import threading
import time
from pathlib import Path

from minidl.support.files import write_atomically

PATIENCE_SECONDS = 4.0
MAX_DOWNLOAD_BYTES = 2**26
FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
MIRRORS = {
    "mnist": ["https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/"],
    "fashion-mnist": [
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    ],
}
SHA256 = {  # in the order of FILES
    "mnist": [
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ],
    "fashion-mnist": [
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ],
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
                name = missing[0]
                write_atomically(folder / name, _fetch(mirror + name, SHA256[dataset][FILES.index(name)]))
                missing.remove(name)
            return
        except (OSError, RuntimeError) as error:  # the latter where no thread can start
            failures.append(f"  {mirror}: {error}\n")
    raise DownloadError(
        f"Could not download {dataset}.\n{''.join(failures)}"
        f"Put {', '.join(missing)} in {folder}, or pass the path of a folder that holds the data."
    )


def _fetch(url: str, sha256: str) -> bytes:
    import hashlib

    import pooch
    from tqdm import tqdm

    received, errors = io.BytesIO(), []

    def receive() -> None:
        try:
            pooch.HTTPDownloader(timeout=2 * PATIENCE_SECONDS, chunk_size=8192)(url, received, None)
        except Exception as error:
            errors.append(error)

    # A socket's timeout covers neither a stalled name lookup nor a trickle, so the transfer runs in a
    # thread that can be left behind. Closing `received` ends it at its next write.
    thread = threading.Thread(target=receive, daemon=True)
    name = url.rpartition("/")[2]
    thread.start()
    with received, tqdm(desc=f"Downloading {name}", unit="B", unit_scale=True, leave=False, disable=None) as bar:
        size, last_progress = 0, time.monotonic()
        while thread.is_alive():
            thread.join(0.05)
            if news := received.tell() - size:
                bar.update(news)
                size, last_progress = size + news, time.monotonic()
            if size > MAX_DOWNLOAD_BYTES:
                raise OSError(f"{name} is past the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
            if time.monotonic() - last_progress > PATIENCE_SECONDS:
                raise OSError(f"stalled for {PATIENCE_SECONDS:g} seconds")
        content = received.getvalue()
    if errors:
        cause: BaseException = errors[0]
        while cause.__context__:  # the innermost error is the one in plain words
            cause = cause.__context__
        raise OSError(str(cause))
    if hashlib.sha256(content).hexdigest() != sha256:
        raise OSError(f"{name} arrived with the wrong SHA-256")
    return content
