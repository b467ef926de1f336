"""What the MNIST examples share: their flags, their data, and what they do with a trained model."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from minidl import Sequential
from minidl.data import DownloadError, load_fashion_mnist, load_mnist, load_mnist_sample


@dataclass
class Digits:
    """Rows to train on, and rows to be scored on, whose `name` labels every result."""

    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray
    name: str


def parse_flags(description: str | None, recipes: list[str]) -> argparse.Namespace:
    """The command line. A setting that is left out is None, and the recipe decides it."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with the data; by default it is downloaded once")
    parser.add_argument("--recipe", choices=recipes)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--hidden", type=positive, nargs="+", help="the sizes of the hidden dense layers")
    parser.add_argument("--lr", "--learning-rate", type=rate)
    parser.add_argument("--batch-size", type=positive)
    parser.add_argument("--epochs", type=positive)
    parser.add_argument("--validate", action="store_true", help="score on the last sixth of the training set")
    parser.add_argument("--save", type=Path, metavar="FILE", help="write the trained model")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path(), metavar="FOLDER", help="write plots")
    flags = parser.parse_args()
    if flags.save and flags.save.is_dir():
        parser.error(f"--save needs a file name, but {flags.save} is a folder")
    if flags.plot:
        require_plots(parser)
    return flags


def parse_drawing_flags(description: str | None, epochs: int, picture: str, **sizes: int) -> argparse.Namespace:
    """The command line of an example that draws digits. `sizes` are further flags, with their defaults."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with the data; by default it is downloaded once")
    parser.add_argument("--seed", type=int, default=1)
    for name, default in {"epochs": epochs, **sizes}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--picture", type=Path, default=picture, metavar="FILE", help="default: %(default)s")
    parser.set_defaults(dtype="float32", validate=False)
    require_plots(parser)
    return parser.parse_args()


def require_plots(parser: argparse.ArgumentParser) -> None:
    """Stop now if matplotlib is missing, so that it costs no training time."""
    try:
        import minidl.plot  # noqa: F401
    except ImportError as error:
        parser.error(str(error))


def positive(text: str) -> int:
    """A whole number above 0."""
    if int(text) < 1:
        raise ValueError
    return int(text)


def rate(text: str) -> float:
    """A finite number above 0."""
    if not 0 < float(text) < np.inf:
        raise ValueError
    return float(text)


def load_digits(flags: argparse.Namespace, fashion: bool = False) -> Digits:
    """The full data set or, if MNIST is neither here nor within reach, the bundled sample."""
    name = "Fashion-MNIST" if fashion else "MNIST"
    try:
        (x, y), test = (load_fashion_mnist if fashion else load_mnist)(flags.data, dtype=flags.dtype)
    except DownloadError as error:
        if fashion:
            raise SystemExit(f"error: {error}") from None
        print(f"{error}\n\nUsing the bundled sample instead. The results below are the sample's, not MNIST's.\n")
        name, ((x, y), test) = "bundled sample", load_mnist_sample(dtype=flags.dtype)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    if flags.validate:
        cut = len(x) * 5 // 6
        return Digits(x[:cut], y[:cut], x[cut:], y[cut:], f"{name} validation set")
    return Digits(x, y, *test, f"{name} test set")


def score(model: Sequential, x: np.ndarray, y: np.ndarray) -> str:
    """How many rows the model gets right."""
    right = int((model.predict(x).argmax(axis=1) == y).sum())
    return f"{right:,} / {len(y):,} ({right / len(y):.2%})"


def save_and_plot(model: Sequential, digits: Digits, flags: argparse.Namespace) -> None:
    """Act on --save and --plot."""
    if flags.save:
        model.save(flags.save)
        print(f"Saved {flags.save}")
    if flags.plot:
        from minidl import plot

        predicted = model.predict(digits.x_test)
        figures = {
            "curves": plot.curves(model.history),
            "confusion_matrix": plot.confusion_matrix(digits.y_test, predicted),
            "worst_mistakes": plot.worst_mistakes(digits.x_test, digits.y_test, predicted),
            "first_layer_weights": plot.first_layer_weights(model),
        }
        flags.plot.mkdir(parents=True, exist_ok=True)
        for name, figure in figures.items():
            figure.savefig(flags.plot / f"{name}.png")
            print(f"Saved {flags.plot / name}.png")


def save_drawings(images: np.ndarray, path: Path) -> None:
    """Write a hundred digits as one picture, ten by ten."""
    from matplotlib.image import imsave

    sheet = images.reshape(10, 10, 28, 28).transpose(0, 2, 1, 3).reshape(280, 280)
    path.parent.mkdir(parents=True, exist_ok=True)
    imsave(path, sheet.repeat(2, axis=0).repeat(2, axis=1), cmap="gray_r", vmin=0, vmax=1)
    print(f"Saved {path}")
