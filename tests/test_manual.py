"""The built manual is complete, shows what its code gives and is self-contained, under MkDocs and Zensical alike."""

import inspect
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

pytestmark = pytest.mark.manual
ROOT = Path(__file__).parents[1]
PLUMBING = {"minidl.initializers.checked", "minidl.initializers.draw", "minidl.metrics.named"}
PARTS = {
    "formulas": r"<math\b.*?</math>",
    "API objects": r'<h\d id="(minidl[\w.]*)"',
    "outputs": r'<div class="output">.*?</div>',
}


def build(builder, project):
    command = [sys.executable, "-m", builder, "build", "--strict"]
    return subprocess.run(command, cwd=project, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def pages(site):
    return {page.relative_to(site).as_posix(): page.read_text(encoding="utf-8") for page in site.rglob("*.html")}


def found(part, site):
    return {name: re.findall(PARTS[part], page, re.DOTALL) for name, page in pages(site).items()}


@pytest.fixture(scope="module")
def by_zensical(built_manual, tmp_path_factory):
    """Zensical writes only inside the project, so it builds a copy. The blocks' outputs come from the cache."""
    project = tmp_path_factory.mktemp("zensical")
    shutil.copy(ROOT / "mkdocs.yml", project)
    for folder in ("docs", "examples", "minidl"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("extensions", "__pycache__"))
    (project / "docs/extensions").symlink_to(ROOT / "docs/extensions")
    result = build("zensical", project)
    assert result.returncode == 0, result.stdout
    return project / "site"


@pytest.fixture(params=["built_manual", "by_zensical"])
def site(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def one_page(tmp_path):
    """Makes a project of one page, with the manual's own extensions."""

    def write(*blocks):
        (tmp_path / "docs").mkdir()
        (tmp_path / "docs/index.md").write_text("# Page\n" + "".join(f"\n```python\n{code}\n```\n" for code in blocks))
        (tmp_path / "docs/extensions").symlink_to(ROOT / "docs/extensions")
        settings = (ROOT / "mkdocs.yml").read_text(encoding="utf-8")
        (tmp_path / "mkdocs.yml").write_text(re.sub(r"^(nav|watch):.*\n(  .*\n)*", "", settings, flags=re.MULTILINE))
        return tmp_path

    return write


@pytest.mark.parametrize("part", PARTS)
def test_both_builders_give_the_same_pages_with_the_same_parts(part, built_manual, by_zensical):
    ours = found(part, built_manual)
    assert any(ours.values())
    assert found(part, by_zensical) == ours


@pytest.mark.parametrize("part", ["", ".data", ".initializers", ".metrics", ".onnx", ".plot", ".sklearn"])
def test_reference_has_every_public_name(part, built_manual):
    module = import_module(f"minidl{part}")
    defined = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    names = [name for name in getattr(module, "__all__", defined) if callable(getattr(module, name))]
    public = {f"minidl{part}.{name}" for name in names if not name.startswith("_")} - PLUMBING
    assert public
    assert public.difference(*found("API objects", built_manual).values()) == set()


def test_every_formula_became_mathml(site):
    assert [name for name, page in pages(site).items() if 'class="arithmatex"' in page] == []
    formulas = [formula for page in found("formulas", site).values() for formula in page]
    assert [formula for formula in formulas if "\\" in formula] == []  # a command that was not understood


def test_pages_and_styles_load_nothing_from_other_hosts(site):
    tag = r'<(?:script|link|img|iframe)\b[^>]*(?:src|href)="(?:https?:)?//[^"]*'
    assert re.findall(tag, "".join(pages(site).values())) == []
    styles = "".join(sheet.read_text(encoding="utf-8") for sheet in site.rglob("*.css"))
    assert re.findall(r"""(?:url\(|@import)\s*["']?(?:https?:)?//[^)]*""", styles) == []


def test_the_tour_shows_what_it_prints_and_draws(built_manual):
    shown = "".join(found("outputs", built_manual)["index.html"])
    assert "(10000, 28, 28, 1)" in shown and "101,770" in shown and "epoch 5/5" in shown
    assert shown.count("<img") == 4


def test_no_output_has_a_progress_bar_or_a_warning(built_manual):
    outputs = [output for page in found("outputs", built_manual).values() for output in page]
    assert [output for output in outputs if re.search(r"\r|so far|\w+Warning: ", output)] == []


def test_what_a_block_prints_stays_text_and_what_it_writes_is_thrown_away(one_page):
    project = one_page("text = '<b>*not*</b> $x$'", "print(text)\nopen('litter.txt', 'w').close()")
    assert build("mkdocs", project).returncode == 0
    (output,) = found("outputs", project / "site")["index.html"]
    assert "<pre>&lt;b&gt;*not*&lt;/b&gt; $x$</pre>" in output
    assert not [*project.rglob("litter.txt"), *ROOT.glob("litter.txt")]


@pytest.mark.parametrize("builder", ["mkdocs", "zensical"])
def test_a_block_that_raises_fails_the_build(builder, one_page):
    result = build(builder, one_page("print(1 / 0)"))
    assert result.returncode != 0
    assert "division by zero" in result.stdout
