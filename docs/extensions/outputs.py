"""Runs each page's Python blocks as the cells of a notebook, and shows under each what it printed and drew.

Only a plain `python` fence is run: not one with a title, nor `{ .python }`. A block that raises fails the build.
"""

import html
import os
import re
import tempfile
from importlib import metadata
from pathlib import Path

import joblib
import nbclient
from markdown import Extension, Markdown
from markdown.preprocessors import Preprocessor
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_notebook

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
ENVIRONMENT = {
    "MINIDL_BACKEND": "numpy",  # the same results with and without numba, and no wait for its kernels
    "MPLBACKEND": "inline",
    "PYTHONPATH": str(ROOT),
    "TQDM_DISABLE": "1",
}


class Outputs(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(RunBlocks(md), "outputs", priority=28)  # after snippets, before fences


class RunBlocks(Preprocessor):
    def run(self, lines: list[str]) -> list[str]:
        page = "\n".join(lines)
        if not (blocks := BLOCK.findall(page)):
            return lines
        results = iter(outputs_of(blocks, all_that_they_depend_on()))
        return BLOCK.sub(lambda block: f"{block[0]}\n\n{self.shown(next(results))}", page).split("\n")

    def shown(self, outputs: list[NotebookNode]) -> str:
        return self.md.htmlStash.store(f'<div class="output">{"".join(map(as_html, outputs))}</div>') if outputs else ""


@joblib.Memory(ROOT / ".manual_cache", verbose=0).cache
def outputs_of(blocks: list[str], depends_on: str) -> list[list[NotebookNode]]:
    """What each block gives, in a new process and an empty folder. The cache serves until an argument changes."""
    notebook = new_notebook(cells=[new_code_cell(block) for block in blocks])
    settings = ["--InteractiveShell.ast_node_interactivity=none", "--HistoryManager.enabled=False"]
    client = nbclient.NotebookClient(notebook, coalesce_streams=True, extra_arguments=settings)
    with tempfile.TemporaryDirectory() as folder:
        client.execute(cwd=folder, env=os.environ | ENVIRONMENT, transport_encryption="auto")
    return [cell.outputs for cell in notebook.cells]


def all_that_they_depend_on() -> str:
    """A digest of minidl's source, of this file and of the libraries' versions."""
    sources = [path.read_bytes() for path in [Path(__file__), *sorted(ROOT.glob("minidl/**/*.py"))]]
    return joblib.hash([sources, sorted({f"{each.name} {each.version}" for each in metadata.distributions()})])


def as_html(output: NotebookNode) -> str:
    if output.output_type == "stream":
        return f"<pre>{html.escape(output.text.rstrip())}</pre>"
    return f'<img alt="The plot that the code above draws" src="data:image/png;base64,{output.data["image/png"]}">'
