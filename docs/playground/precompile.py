"""Turns the standard library and NumPy into bytecode, which more than halves the time that the page takes to load.

Bytecode belongs to one version of Python, so `fetch.py` runs this under Pyodide, in the folder that it has filled.
"""

import io
import marshal
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

HEADER = MAGIC_NUMBER + bytes(12)  # no flags, and no date or size of a source to compare with

for path in [Path("python_stdlib.zip"), *Path().glob("numpy-*.whl")]:
    with ZipFile(io.BytesIO(path.read_bytes())) as old, ZipFile(path, "w", ZIP_DEFLATED) as new:
        for name in old.namelist():
            if "/tests/" in name:
                continue
            if name.endswith(".py"):
                new.writestr(f"{name}c", HEADER + marshal.dumps(compile(old.read(name), name, "exec")))
            else:
                new.writestr(name, old.read(name))
