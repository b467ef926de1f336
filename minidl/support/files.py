"""Writing a file so that a crash or a full disk leaves the earlier one intact."""

import os
import stat
from pathlib import Path


class NotHereError(ValueError):
    """A file is whole, but opening it needs a class or a newer minidl that this program lacks."""


def check_writable(path: str | os.PathLike[str]) -> Path:
    """The file that `path` leads to, provided that it may be written."""
    target = Path(path).expanduser().resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"Cannot write {path}: it is a folder or a device. Give the name of a file.")
    # A rename would replace a read-only file, and os.access says yes to root.
    if target.exists() and not (target.stat().st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(f"Cannot replace {path}: it is read-only.")
    folder = next(parent for parent in target.parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PermissionError(f"Cannot write {path}: {folder} is not a folder that may be written to.")
    return target


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write beside `path`, flush to disk, then rename over it."""
    target = check_writable(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
