"""Fills `runtime/` with what the playground loads: Pyodide, and wheels of NumPy and of this checkout.

Run it again after a change to minidl.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYODIDE = "pyodide@314"
PYODIDE_FILES = ["pyodide.mjs", "pyodide.asm.mjs", "pyodide.asm.wasm", "pyodide-lock.json", "python_stdlib.zip"]
LIBRARIES = ["numpy", "threadpoolctl"]  # all that training imports
RUN_UNDER_PYODIDE = """
import { loadPyodide } from "./pyodide.mjs";
const pyodide = await loadPyodide();
pyodide.mountNodeFS("/runtime", process.cwd());
pyodide.FS.chdir("/runtime");
pyodide.runPython(process.argv[1]);
"""


def fetch_pyodide(folder: Path) -> None:
    npm = shutil.which("npm") or sys.exit("Pyodide comes from npm, which is not on the PATH. Install Node.js.")
    subprocess.run([npm, "pack", "--loglevel=error", PYODIDE], cwd=folder, check=True)
    (package,) = folder.glob("*.tgz")
    with tarfile.open(package) as archive:
        for name in PYODIDE_FILES:
            (folder / name).write_bytes(archive.extractfile(f"package/{name}").read())
    package.unlink()


def fetch_wheels(folder: Path) -> None:
    pyodide = json.loads((folder / "pyodide-lock.json").read_bytes())["info"]
    target = ["--python-version", pyodide["python"], "--platform", f"pyemscripten_{pyodide['abi_version']}_wasm32"]
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "download", "--only-binary=:all:", *target, *LIBRARIES], cwd=folder, check=True)
    subprocess.run([*pip, "wheel", "--no-deps", HERE.parents[1]], cwd=folder, check=True)
    (folder / "wheels.json").write_text(json.dumps(sorted(wheel.name for wheel in folder.glob("*.whl"))))


def precompile(folder: Path) -> None:
    program = (HERE / "precompile.py").read_text(encoding="utf-8")
    subprocess.run(["node", "--input-type=module", "--eval", RUN_UNDER_PYODIDE, program], cwd=folder, check=True)


def main() -> None:
    runtime = HERE / "runtime"
    with tempfile.TemporaryDirectory() as scratch:  # so that a failure leaves the old folder whole
        fresh = Path(scratch, "runtime")
        fresh.mkdir()
        try:
            fetch_pyodide(fresh)
            fetch_wheels(fresh)
            precompile(fresh)
        except subprocess.CalledProcessError as error:
            sys.exit(f"Nothing was changed, because {Path(error.cmd[0]).name} failed as shown above.")
        shutil.rmtree(runtime, ignore_errors=True)
        shutil.move(fresh, runtime)
    print(f"Filled {runtime}")


if __name__ == "__main__":
    main()
