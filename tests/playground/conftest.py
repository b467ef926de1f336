"""Headless Chromium, on a manual that is served from a sub-path of this machine."""

import contextlib
import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

PATIENCE = 180_000  # milliseconds, and only so that a page which hangs fails


class Playground:
    """The page, as a reader uses it."""

    def __init__(self, page):
        self.page, self.editor = page, page.get_by_label("Program")

    def text(self, name):
        return self.page.text_content(f"#{name}")

    def wait_for(self, name, text):
        self.page.locator(f"#{name}", has_text=text).wait_for()

    def wait_until_ready(self):
        self.page.wait_for_selector("#trainer:is([data-state=ready], [data-state=broken])")
        assert self.page.is_enabled("#run"), self.text("error") or self.text("missing")

    def choose(self, data):
        self.page.locator("#data").get_by_text(data).click()

    def edit(self, old, new):
        assert old in self.editor.input_value()
        self.editor.fill(self.editor.input_value().replace(old, new))

    def run(self, program=None):
        """Runs it to its end, and returns how it ended."""
        if program is not None:
            self.editor.fill(program)
        self.page.click("#run")
        self.wait_until_ready()
        return self.text("status")

    def accuracy(self):
        return float(self.text("accuracy .held-out b").removesuffix("%"))

    def on_pad(self, places):
        """Where these places, from 0 to 1, are on the screen."""
        self.page.locator("#pad").evaluate("pad => pad.scrollIntoView({block: 'center', behavior: 'instant'})")
        box = self.page.locator("#pad").bounding_box()
        return [{"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]} for x, y in places]


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # here, so that the other tests are collected without it

    chromium = shutil.which("chromium") or pytest.fail("The playground's tests need chromium on the PATH.")
    only_this_machine = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[only_this_machine])


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    """Opens a built site's playground. It must ask nothing of another host, and its scripts must not fail."""

    @contextlib.contextmanager
    def visit(site, **device):
        root = tmp_path_factory.mktemp("host")
        (root / "minidl").symlink_to(site)
        with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(QuietHandler, directory=root)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            with contextlib.ExitStack() as stack:
                stack.callback(server.shutdown)
                context = stack.enter_context(browser.new_context(**device))
                context.set_default_timeout(PATIENCE)
                host, errors = f"http://127.0.0.1:{server.server_port}/", []
                playground = Playground(context.new_page())
                playground.requests = requests = []
                context.on("request", lambda request: requests.append(request.url))
                playground.page.on("pageerror", lambda error: errors.append(error))
                playground.page.on("dialog", lambda dialog: dialog.accept())
                playground.page.goto(f"{host}minidl/playground/")
                yield playground
        assert [url for url in requests if not url.startswith((host, f"blob:{host}", "data:"))] == []
        assert errors == []

    return visit


@pytest.fixture(scope="module")
def loaded(visit, built_manual):
    with visit(built_manual) as playground:
        yield playground


@pytest.fixture
def playground(loaded):
    """The page with its example programs and the spiral. Tests share it, because Python takes seconds to load."""
    if loaded.page.is_enabled("#stop"):
        loaded.page.click("#stop")
    loaded.wait_until_ready()
    for data in ("Digits", "Spiral"):
        loaded.choose(data)
        loaded.page.click("#reset")
    return loaded
