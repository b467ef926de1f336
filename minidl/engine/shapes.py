"""Whether a model takes rows of some shape and, if not, what the user may have meant."""

import math

from minidl.engine.model import Model
from minidl.layers import GlobalAvgPool2D, Layer, Parameter, RandomShift, Standardize
from minidl.layers.windows import Windowed
from minidl.support import Shape, overrides

CHANNELS_LAST = "Channels come last: pass x.transpose(0, 2, 3, 1)."


def output_shape(model: Model, shape: Shape) -> Shape:
    """The shape of an output row for an `x` of this shape, provided that the model's weights fit its rows."""
    built = model.input_shape
    if built is None or shape[1:] == built:
        return model.executors.output_shape(model, shape[1:])
    # A user's weights might broadcast over another number of features without complaint. Indices have none.
    has_other_features = shape[1:][-1:] != built[-1:] and not any(layer.takes_indices for layer in model.walk())
    if has_other_features and any(map(_has_unknown_weights, model.walk())):
        raise ValueError(
            f"The model takes rows of shape {built}, but x has shape {shape}. {_fix(shape, built)}".strip()
        )
    try:
        return model.executors.output_shape(model, shape[1:])
    except (ValueError, IndexError) as error:
        raise ValueError(
            f"The model was built for rows of shape {built}, and does not take x of shape {shape}. "
            + f"{_fix(shape, built)} {error}".strip()
        ) from None


def _has_unknown_weights(layer: Layer) -> bool:
    return overrides(layer, "forward") and any(isinstance(part, Parameter) for _, part in layer.parts())


def _fix(shape: Shape, built: Shape) -> str:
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


def check_channels_last(model: Model, shape: Shape) -> None:
    """Refuse to build a model for images whose channels seem to come first."""
    first = next((layer for layer in model.in_turn() if not isinstance(layer, Standardize)), None)
    takes_images = isinstance(first, Windowed | RandomShift | GlobalAvgPool2D)
    if takes_images and len(shape) == 4 and shape[1] in (1, 3, 4) and min(shape[2:]) > 4:
        raise ValueError(
            f"x has shape {shape}, which would mean {shape[3]} channels. {CHANNELS_LAST} "
            f"If there really are so many, give the model input_shape={shape[1:]}."
        )
