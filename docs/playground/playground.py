"""Runs the reader's program under Pyodide, and tells the page how it goes. The program imports `data` and `watch`."""

import linecache
import sys
import time
import traceback
from collections.abc import Callable
from types import ModuleType

import js
import numpy as np
from points import points
from pyodide.ffi import to_js

import minidl as md
from minidl.data import load_mnist_sample

FILE = "your program"
MAP_SIDE, CURVE_POINTS, TRAINING_POINTS = 80, 300, 450
ASKING_GAP, SHOWING_GAP = 0.2, 0.05  # seconds
CENTRES = (np.arange(MAP_SIDE) + 0.5) * 2 / MAP_SIDE - 1
PLANE = np.stack(np.meshgrid(CENTRES, -CENTRES), axis=-1).reshape(-1, 2)  # from the top left, like pixels


def tell(kind: str, **content: object) -> None:
    js.postMessage(to_js({"kind": kind, **content}))


def chances(model: md.Sequential, x: np.ndarray) -> np.ndarray:
    """Each class's probability for each row, whether the model gives logits or not, and one output or several."""
    outputs = model.predict(x).reshape(len(x), -1)
    are_logits = getattr(model.loss, "from_logits", False)
    if outputs.shape[1] == 1:
        outputs = np.hstack([0 * outputs if are_logits else 1 - outputs, outputs])
    if are_logits:
        outputs = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        outputs /= outputs.sum(axis=1, keepdims=True)
    return np.nan_to_num(outputs).clip(0, 1)


class Watch(md.Callback):
    """Shows a model as it trains, and ends the program when the reader presses Stop."""

    def __init__(self, should_stop: Callable[[], bool]) -> None:
        self.should_stop = should_stop
        self.model: md.Sequential | None = None
        self.next_asking = self.next_showing = 0.0

    def on_step_end(self, model: md.Sequential, step: int, loss: float) -> None:
        self.model = model
        if time.monotonic() >= self.next_asking:
            if self.should_stop():
                raise KeyboardInterrupt  # which, unlike `stop_training`, also ends a loop around `fit`
            self.next_asking = time.monotonic() + ASKING_GAP
        if (began := time.monotonic()) >= self.next_showing:
            self.show(f"Epoch {model.history.epochs + 1}, step {step}")
            took = time.monotonic() - began
            self.next_showing = began + max(SHOWING_GAP, 3 * took)  # most of the time is left for training

    def show(self, progress: str) -> None:
        history = self.model.history
        kept = np.linspace(0, history.epochs - 1, min(history.epochs, CURVE_POINTS)).round().astype(int).tolist()
        curves = {name: [[index + 1, float(values[index])] for index in kept] for name, values in history.items()}
        tell("figures", curves=curves, progress=progress)
        if self.model.input_shape == (2,):
            shares = chances(self.model, PLANE)
            tell("map", side=MAP_SIDE, classes=shares.argmax(axis=1).astype(np.int32), certainty=shares.max(axis=1))


def run(program: str, choice: str, should_stop: Callable[[], bool]) -> None:
    global data, watch
    watch = Watch(should_stop)
    if choice == "digits":
        data = load_mnist_sample()
    else:
        x, y = points(choice)
        data = (x[:TRAINING_POINTS], y[:TRAINING_POINTS]), (x[TRAINING_POINTS:], y[TRAINING_POINTS:])
    linecache.cache[FILE] = len(program), None, program.splitlines(keepends=True), FILE  # for tracebacks
    main = sys.modules["__main__"] = ModuleType("__main__")
    outcome = _attempt(lambda: exec(compile(program, FILE, "exec"), vars(main)))
    if outcome == "Done" and watch.model is not None:
        epochs = watch.model.history.epochs
        outcome = _attempt(lambda: watch.show(f"After {epochs} epoch{'s' * (epochs != 1)}"))
    tell("ended", outcome=outcome, hasModel=watch.model is not None)


def read(ink: list[float]) -> None:
    """Have the model read 28×28 pixels, once they are centred by mass as MNIST's are."""
    image = np.reshape(list(ink), (28, 28))
    centre = (np.indices(image.shape) * image).sum(axis=(1, 2)) / image.sum()
    image = np.roll(image, np.round(14 - centre).astype(int), axis=(0, 1))
    model = watch.model
    shape = model.input_shape if np.prod(model.input_shape) == image.size else (28, 28, 1)
    _attempt(lambda: tell("reading", chances=chances(model, image.reshape(1, *shape))[0]))


def _attempt(action: Callable[[], object]) -> str:
    """Run what may be the reader's code, and show its error with the lines of theirs that led there."""
    try:
        action()
    except KeyboardInterrupt:
        return "Stopped"
    except BaseException as error:
        if isinstance(error, SystemExit) and not error.code:
            return "Done"
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == FILE]
        line = frames[-1].lineno if frames else getattr(error, "lineno", None)
        places = dict.fromkeys(f"Line {frame.lineno}: {frame.line}\n" for frame in frames)
        tell("error", text="".join([*places, *traceback.format_exception_only(error)]), line=line)
        return "Failed"
    finally:
        sys.__stdout__.flush()
        sys.__stderr__.flush()
    return "Done"


def start() -> None:
    sets = {name: np.column_stack(points(name)).tolist() for name in ("blobs", "circles", "spiral")}
    tell("ready", points=sets)
