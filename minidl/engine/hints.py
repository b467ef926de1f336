"""Advice on likely mistakes: of shape, of scale, of layers used twice, and of what training cannot reach."""

import contextlib
import gc
import math
import types
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.engine.data import Data
from minidl.layers import GlobalAvgPool2D, Layer, Parameter, RandomShift, Standardize
from minidl.layers.scopes import StrayParameterError
from minidl.layers.windows import Windowed
from minidl.support import is_ours, overrides, trees, warn
from minidl.support.snapshots import patched
from minidl.support.trees import Tree
from minidl.support.validation import BLOCK_VALUES, Range, all_finite

if TYPE_CHECKING:
    from minidl.sequential import Sequential

CHANNELS_LAST = "Channels come last: pass x.transpose(0, 2, 3, 1)."

# Shapes


def output_shape(model: Sequential, data: Data) -> Tree:
    """The shape of an output row, provided that the model's weights fit these rows."""
    built, executors = model.input_shape, model._minidl.executors
    if data.input_shape == built:
        return executors.output_shape(model, built)
    check_features(model, data)
    try:
        return executors.output_shape(model, data.input_shape)
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"The model was built for rows of shape {built}, and does not take x of shape {data.x_shape}. "
            + f"{_fix(data.x_shape, built)} {error}".strip()
        ) from None


def check_features(model: Sequential, data: Data) -> None:
    """A user's weights might broadcast over another number of features without complaint. Indices have none."""
    built, shape = model.input_shape, data.x_shape
    features = [[each[-1:] for each in trees.leaves(shapes)] for shapes in (built, data.input_shape)]
    if features[0] == features[1] or any(layer.takes_indices for layer in model.walk()):
        return
    for layer in model.walk():
        if overrides(layer, "forward") and any(isinstance(part, Parameter) for _, part in layer.parts()):
            raise ValueError(
                f"The model takes rows of shape {built}, but x has shape {shape}. {_fix(shape, built)}".strip()
            )


@contextlib.contextmanager
def checking_shape(model: Sequential, data: Data) -> Iterator[None]:
    """A block that runs the model. If only that could show the layers' shapes, they are checked after it."""
    try:
        yield
    except Exception:
        if not data.shape_is_checked:
            output_shape(model, data)
        raise
    if not data.shape_is_checked:
        output_shape(model, data)


def _fix(shape: Tree, built: Tree) -> str:
    if trees.is_tree(built):
        return ""
    if len(shape) == len(built) and (shape[-1] == built[-1] or len(built) == 1):
        return "For one sample, add the batch axis: x[None]."
    if len(shape) == len(built) + 1 == 4 and shape[1] == built[-1] != shape[-1]:
        return CHANNELS_LAST
    if len(shape) == 3 and shape[:0:-1] == built and 1 not in built:
        return "Swap the last two axes: x.transpose(0, 2, 1)."
    if math.prod(shape[1:]) == math.prod(built):
        return f"If its values are in the right order, pass x.reshape{(-1, *built)}."
    if math.prod(shape) == math.prod(built):
        return f"For one sample, add the batch axis: x[None], or x.reshape{(1, *built)}."
    return ""


def check_channels_last(model: Sequential, data: Data) -> None:
    """Refuse to build a model for images whose channels seem to come first."""
    first = next((layer for layer in model.in_turn() if not isinstance(layer, Standardize)), None)
    takes_images = isinstance(first, Windowed | RandomShift | GlobalAvgPool2D)
    if (
        takes_images
        and "x" in data.arrays
        and len(shape := data.x_shape) == 4
        and shape[1] in (1, 3, 4)
        and min(shape[2:]) > 4
    ):
        raise ValueError(
            f"x has shape {shape}, which would mean {shape[3]} channels. {CHANNELS_LAST} "
            f"If there really are so many, give the model input_shape={shape[1:]}."
        )


# Scales


def check_digits_survive(x: np.ndarray) -> None:
    """Refuse a feature, such as a Unix time, whose values differ only in digits that float32 drops."""
    sample = x[:: 1 + x.size // BLOCK_VALUES].reshape(-1, x.shape[-1] if x.ndim > 1 else 1).astype(np.float64)
    lost, span = np.abs(sample - sample.astype(np.float32)).max(axis=0), np.ptp(sample, axis=0)
    for feature in np.flatnonzero((lost > span / 100) & (span > 1e-6 * lost) & (lost > 1e-3))[:1]:
        raise ValueError(
            f"Feature {feature} of x is about {sample[0, feature]:.3g} and varies by only {span[feature]:.3g}, which "
            'float32 cannot show. Start the model with Standardize(), subtract its mean, or use dtype="float64".'
        )


def warn_if_rescaled(given: Range, trained: Range, values: int) -> None:
    """Warn of inputs on quite another scale than the training data, such as pixels not divided by 255."""
    reach, trained_reach = max(-given[0], given[1]), max(-trained[0], trained[1])
    could_be_pixels = values > 100 and trained[0] >= 0 and trained[1] <= 255
    if reach > 20 * trained_reach > 0 or (0 < 200 * reach < trained_reach and could_be_pixels):
        warn(
            f"x ranges from {given[0]:g} to {given[1]:g}, but the model was trained on values from "
            f"{trained[0]:g} to {trained[1]:g}. Scale it as the training data was."
        )


def warn_if_unscaled_pixels(given: Range, row_values: int) -> None:
    """Warn of first training data that looks like pixels divided by 255 never, or twice."""
    if row_values >= 64 and given[0] >= 0 and any(0.8 * top < given[1] < 1.001 * top for top in (255, 1 / 255)):
        warn(
            f"x ranges from {given[0]:g} to {given[1]:g}, and networks learn badly far from a scale of 1. "
            "Divide pixels by 255, once, or start the model with Standardize()."
        )


# Layers that have been trained already. In cross-validation such a model has seen the rows that it is tested on.

#: Under one of its parameters, what each trained model was made of, and the model. A copy is not in here.
_trained: weakref.WeakKeyDictionary[Parameter, dict[Any, weakref.ref[Layer]]] = weakref.WeakKeyDictionary()


def _makeup(model: Sequential) -> tuple[Any, ...]:
    return tuple((type(layer), *map(weakref.ref, layer.scales())) for layer in model.layers)


def check_not_trained_as_another(model: Sequential) -> None:
    """Refuse a model whose layers are exactly those of another that was trained."""
    for parameter in () if model._minidl.is_slice else [*model.scales()][:1]:
        owner = _trained.get(parameter, {}).get(_makeup(model))
        if owner is not None and owner() is not model:
            raise ValueError(
                "These layers were already trained as another model, and would keep their weights. For a fresh "
                "model, make new layers, for example in a function that returns the list. To go on from the trained "
                "weights, use that model, model[:] or model.copy()."
            )


def note_trained(model: Sequential) -> None:
    """Remember that these layers have been trained as this model."""
    for parameter in [*model.scales()][:1]:
        _trained.setdefault(parameter, {}).setdefault(_makeup(model), weakref.ref(model))


# What went wrong in a step


def name_stray(error: BaseException, users_parts: list[Any]) -> None:
    """If training failed because it read a parameter that nothing holds, say where that is kept."""
    if isinstance(error, StrayParameterError):
        (stray,) = error.args
        attributes = [(type(part), name, value) for part in users_parts for name, value in vars(part).items()]
        places = [f"{cls.__name__}.{name}" for cls, name, value in attributes if _leads_to(value, stray, depth=6)]
        raise ValueError(
            f"Training reads a {stray!r} in {places[0] if places else 'a global or a closure'}, where it would be "
            "neither trained nor saved. Keep it, or its layer, in an attribute of a layer, or in a list, tuple or "
            "dict there. If it is to stay as it is, set trainable = False."
        ) from None


def _leads_to(value: Any, target: Parameter, depth: int) -> bool:
    if value is target or not depth or isinstance(value, type | types.ModuleType | types.FunctionType):
        return value is target
    return any(_leads_to(each, target, depth - 1) for each in gc.get_referents(value))


def first_not_finite(model: Sequential, loss: Any, run_step: Callable[[], Any]) -> str:
    """Run a step, and say which layer is the first to give an output or a gradient that is not finite."""
    found: list[tuple[str, Any, float]] = []
    largest = 0.0

    def watched(layer: Layer, path: str, name: str) -> Callable[..., Any]:
        method, own = getattr(layer, name), [part for _, part in layer.parts() if isinstance(part, Parameter)]

        def run(x: Any, ctx: Any, *args: Any, **options: Any) -> Any:
            nonlocal largest
            y = method(x, ctx, *args, **options)
            if isinstance(x, np.ndarray) and isinstance(y, np.ndarray) and not found:
                if name == "backward" and not all_finite(x):
                    found.append((f"the gradient of {loss!r}", loss, largest))
                largest = max(largest, float(np.abs(x).max(initial=0)))
                if not all(map(all_finite, [y, *(each.grad for each in own if name == "backward")])):
                    what = "output" if name == "forward" else "gradient"
                    found.append((f"the {what} of {type(layer).__name__} ({path})", layer, largest))
            return y

        return run

    with contextlib.ExitStack() as patches:
        for path, layer in model.named_parts():
            if isinstance(layer, Layer):
                patches.enter_context(patched(layer, "forward", watched(layer, path, "forward")))
                patches.enter_context(patched(layer, "backward", watched(layer, path, "backward")))
        losses = run_step()["losses"]
    if not all_finite(losses) and not (found and "output" in found[0][0]):
        found.insert(0, (f"the value of {loss!r}", loss, largest))
    advice = "Lower the learning rate, scale the inputs, or set clip_norm."
    if not found:
        return advice
    what, part, largest = found[0]
    if not is_ours(type(part)) and largest < 1e4:
        advice = (
            "What it was given is moderate, so look in its formula for a log, a root or a division at 0 or below. "
            "Both branches of np.where count."
        )
    return f"The first value that was not finite is {what}. {advice}"
