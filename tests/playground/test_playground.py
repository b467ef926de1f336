"""The playground in a browser. It needs `python docs/playground/fetch.py` to have been run."""

import shutil
import subprocess
import sys

import pytest

import minidl

pytestmark = pytest.mark.manual

SEVEN = [(0.25, 0.25), (0.7, 0.25), (0.45, 0.8)]
SMALL_ZERO_IN_A_CORNER = [(0.2, 0.05), (0.12, 0.12), (0.1, 0.26), (0.17, 0.35), (0.26, 0.28), (0.28, 0.12), (0.2, 0.05)]
MARKUP = '</textarea><img src="none" onerror="document.title = 1"><b>&amp;</b>'
PAINTED_SHARE = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((value, index) => index % 4 === 3 && value).length / (data.length / 4);
}"""


def painted_share(playground):
    return playground.page.locator("#plane").evaluate(PAINTED_SHARE)


def draw(playground, places):
    mouse = playground.page.mouse
    first, *others = playground.on_pad(places)
    mouse.move(**first)
    mouse.down()
    for place in others:
        mouse.move(**place)
    mouse.up()


def reading(playground):
    playground.wait_for("reading", "It reads")
    return playground.text("reading")


def test_it_runs_this_minidl_from_the_manuals_own_files(playground):
    assert playground.run("import sys, minidl\nprint(sys.platform, minidl.__version__, end='!')") == "Done"
    playground.wait_for("printed", f"emscripten {minidl.__version__}!")
    assert "callbacks=[watch]" in playground.text("progress")
    # So the check on hosts sees the worker's requests too.
    assert any(url.endswith("/minidl/playground/runtime/pyodide.asm.wasm") for url in playground.requests)


@pytest.mark.parametrize("data", ["Blobs", "Circles", "Spiral"])
def test_the_example_learns_the_points(playground, data):
    playground.choose(data)
    if data != "Spiral":
        playground.edit("epochs=150", "epochs=30")
    assert 0.02 < painted_share(playground) < 0.3  # the points alone
    assert playground.run() == "Done"
    assert playground.accuracy() > 95
    assert painted_share(playground) > 0.95


def test_a_layer_of_the_readers_own_trains(playground):
    playground.edit("md.Tanh()", "Wave()")
    playground.edit("epochs=150", "epochs=40")
    assert playground.run() == "Done"
    assert playground.accuracy() > 95


@pytest.mark.parametrize(
    ("head", "loss"),
    [
        ("md.Dense(2)", "md.CrossEntropy(from_logits=True)"),
        ("md.Dense(1)", "md.BinaryCrossEntropy(from_logits=True)"),
        ("md.Dense(1), md.Sigmoid()", "md.BinaryCrossEntropy()"),
    ],
)
def test_the_map_takes_logits_and_single_outputs(playground, head, loss):
    playground.choose("Circles")
    playground.edit("md.Dense(classes), md.Softmax()", head)
    playground.edit("md.CrossEntropy()", loss)
    playground.edit("epochs=150", "epochs=20")
    assert playground.run() == "Done"
    colour_at = "(canvas, at) => [...canvas.getContext('2d').getImageData(at, at, 1, 1).data]"
    corner, middle = (playground.page.locator("#plane").evaluate(colour_at, at) for at in (5, 400))
    assert corner[0] > corner[2] and middle[2] > middle[0]  # orange around blue


def test_it_reads_drawn_digits_of_any_size_and_place(playground):
    playground.choose("Digits")
    assert playground.run() == "Done"
    assert playground.accuracy() > 90
    for places, digit in [(SEVEN, 7), (SMALL_ZERO_IN_A_CORNER, 0)]:
        draw(playground, places)
        assert reading(playground) == f"It reads {digit}"
        playground.page.click("#clear")
        assert playground.text("reading") == "Draw a digit"


def test_the_page_answers_while_it_trains_and_stop_keeps_the_network(visit, built_manual):
    with visit(built_manual) as playground:
        playground.wait_until_ready()
        playground.choose("Digits")
        playground.edit("epochs=6", "epochs=1_000_000")
        playground.page.click("#run")
        playground.page.wait_for_function("document.querySelector('#loss polyline').points.length > 1")
        playground.editor.press("Control+End")
        playground.editor.press_sequentially("# typed meanwhile")
        draw(playground, SEVEN)
        assert playground.text("status") == "Running…"
        playground.page.evaluate("() => { window.setTimeout = () => {} }")  # however busy the machine, no restart
        playground.page.click("#stop")
        assert reading(playground) == "It reads 7"
        assert playground.text("status") == "Stopped"
        assert playground.editor.input_value().endswith("# typed meanwhile")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("md.Dense(classes)", "md.Dense(0)", "ValueError: units"),
        ("seed=0", "seed=0 0", "SyntaxError"),
        ("(x, y), held_out = data", "input()", "EOFError"),
        ("(x, y), held_out = data", "raise SystemExit('no')", "SystemExit: no"),
    ],
)
def test_an_error_is_shown_with_its_line_and_loses_nothing(playground, old, new, message):
    playground.edit(old, new)
    program = playground.editor.input_value()
    assert playground.run() == "Failed"
    assert message in playground.text("error")
    assert new in playground.text("editor .blamed")
    assert playground.editor.input_value() == program
    assert playground.run("pass") == "Done"
    assert playground.text("error") == ""


def test_an_error_in_the_readers_layer_points_into_it(playground):
    playground.edit("md.Tanh()", "Wave()")
    playground.edit("np.sin(3 * x)", "np.sine(x)")
    assert playground.run() == "Failed"
    assert "sine" in playground.text("error")
    assert "np.sine(x)" in playground.text("editor .blamed")


def test_an_endless_loop_is_stopped_and_its_text_outlives_a_reload(playground):
    program = "while True:\n    print('again and again')"
    playground.editor.fill(program)
    playground.page.click("#run")
    playground.wait_for("printed", "The rest is not shown.")
    playground.page.click("#stop")
    playground.wait_until_ready()
    assert playground.editor.input_value() == program
    playground.page.click("#run")
    playground.wait_for("printed", "again and again")
    playground.page.reload()
    playground.wait_until_ready()  # so it did not run again by itself
    assert playground.editor.input_value() == program


def test_python_starts_again_if_the_program_ends_it(playground):
    playground.run("import os\nos._exit(1)")
    assert playground.text("error")
    assert playground.run("pass") == "Done"


def test_each_kind_of_data_keeps_its_program(playground):
    playground.editor.fill("# for points")
    playground.choose("Digits")
    playground.editor.fill("# for digits")
    playground.choose("Blobs")
    assert playground.editor.input_value() == "# for points"
    playground.choose("Digits")
    assert playground.editor.input_value() == "# for digits"


def test_what_is_typed_printed_or_raised_stays_text(playground):
    assert playground.run(f"text = '{MARKUP}'\nprint(text)\nraise ValueError(text)") == "Failed"
    for name in ("editor > div", "printed", "error"):
        playground.wait_for(name, MARKUP)
    assert playground.page.locator("#trainer img").count() == 0


def test_it_works_by_keyboard_alone(playground):
    keyboard = playground.page.keyboard

    def press(keys):
        for key in keys.split():
            keyboard.press(key)

    playground.page.get_by_label("Spiral").focus()
    press("ArrowRight Tab Tab Tab Control+End")
    keyboard.type("if True:\nprint('indented', len(x))")
    press("Control+Enter")
    playground.wait_for("printed", "indented 10000")
    playground.wait_until_ready()
    press("Tab Tab Space" + " ArrowDown" * 10 + " Space")
    assert reading(playground) == "It reads 1"
    press("Tab Enter")
    assert playground.text("reading") == "Draw a digit"


def test_it_works_by_touch_on_a_phone_in_the_dark(visit, built_manual):
    phone = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True, "color_scheme": "dark"}
    with visit(built_manual, **phone) as playground:
        page = playground.page
        playground.wait_until_ready()
        page.locator("#data").get_by_text("Digits").tap()
        playground.edit("epochs=6", "epochs=2")
        page.tap("#run")
        playground.wait_until_ready()
        screen = page.context.new_cdp_session(page)
        for number, place in enumerate(playground.on_pad(SEVEN)):
            kind = "touchMove" if number else "touchStart"
            screen.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [place]})
        screen.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        assert reading(playground) == "It reads 7"
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_without_the_runtime_it_says_what_to_run(visit, built_manual, tmp_path):
    shutil.copytree(built_manual, tmp_path / "site", ignore=shutil.ignore_patterns("runtime"))
    with visit(tmp_path / "site") as playground:
        playground.wait_for("missing", "python docs/playground/fetch.py")
        assert playground.page.is_disabled("#run")


def test_it_works_as_zensical_builds_it(visit, pytestconfig, tmp_path):
    shutil.copytree(pytestconfig.rootpath / "docs/playground", tmp_path / "docs/playground")
    shutil.copy(pytestconfig.rootpath / "docs/playground.md", tmp_path / "docs")
    (tmp_path / "mkdocs.yml").write_text("site_name: minidl\ntheme: {name: material, font: false}\n")
    subprocess.run([sys.executable, "-m", "zensical", "build"], cwd=tmp_path, check=True)
    with visit(tmp_path / "site") as playground:
        playground.wait_until_ready()
        assert playground.page.is_hidden("#pad")  # so the styles were found
        playground.edit("epochs=150", "epochs=2")
        assert playground.run() == "Done"
        assert playground.text("progress") == "After 2 epochs"
