"""Turning what a user passes into `Data`. All is checked here, once, and nothing large is copied."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.engine import hints
from minidl.engine.data import SPLIT_SEED, Data, Seen
from minidl.engine.streams import Source, Stream, is_stream
from minidl.layers import Conv2D, Dense, Standardize
from minidl.losses import Loss, weighting
from minidl.support import overrides, validation, whole

if TYPE_CHECKING:
    from minidl.sequential import Sequential


def input_source(model: Sequential, x: Any) -> Source:
    """Inputs with no targets: an array, or a stream of batches."""
    if type(x) is np.ndarray or not is_stream(x, model.input_shape, has_targets=False):
        return inputs(model, x)
    return Stream(x, functools.partial(inputs, model), "x", has_targets=False)


def source(
    model: Sequential, check: Callable[..., Data], x: Any, y: Any, sample_weight: Any, steps: int | None = None
) -> Source:
    """Arrays or, with no `y`, a stream of batches, as `check(x, y, sample_weight)` makes them."""
    if y is not None:
        _check_no_steps("steps_per_epoch", steps)
        return check(x, y, sample_weight)
    if sample_weight is not None or not is_stream(x, model.input_shape, has_targets=True):
        raise ValueError("Give y as well, or give as x an iterable of batches: (x, y) or (x, y, sample_weight).")
    return Stream(x, check, "x", steps=None if steps is None else whole("steps_per_epoch", steps), goes_on=True)


def _check_no_steps(name: str, steps: int | None) -> None:
    if steps is not None:
        raise ValueError(f"{name} is for a stream of batches. Arrays are gone through whole: leave it out.")


def _one_array(name: str, values: Any) -> np.ndarray:
    if isinstance(values, tuple) and values and all(getattr(each, "ndim", 0) for each in values):
        raise ValueError(
            f"{name} is a tuple of {len(values)} arrays, but a model has one input and one output. Join them with "
            "np.concatenate or np.stack, and take them apart with Select. For batches, pass a list."
        )
    return validation.numeric_array(name, values)


def checker(model: Sequential, loss: Loss, seen: Seen | None = None) -> Callable[..., Data]:
    """`examples` for this model and loss."""
    return functools.partial(examples, model, loss=loss, seen=seen)


def training_source(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, steps: int | None) -> Source:
    """What to train on. A stream's later batches must have the columns of its first."""
    given = source(model, functools.partial(training_data, model, loss=loss), x, y, sample_weight, steps)
    if isinstance(given, Stream) and given.first.seen:
        given.check = checker(model, loss, given.first.seen)
    return given


def inputs(model: Sequential, x: Any) -> Data:
    """Check `x`, and build the model for it if that is still to do."""
    seen = model._minidl.seen
    table = _in_order(model, x, seen)
    rows = _one_array("x", table)
    is_known = model.input_shape in (None, rows.shape[1:])
    can_check = is_known or model._minidl.executors.watch(model).has_promised  # other code runs on real rows alone
    if not is_known:
        (hints.output_shape if can_check else hints.check_features)(model, rows.shape)  # they refuse what does not fit
    data = _inputs(model, rows, table, seen)
    data.shape_is_checked = can_check
    return data


def examples(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, seen: Seen | None = None) -> Data:
    """Check `x`, and `y` as targets of this loss."""
    seen, given = seen or model._minidl.seen, (x, y, sample_weight)
    validation.check_same_order(x=x, y=y, sample_weight=sample_weight)
    x = _in_order(model, x, seen)
    y = validation.in_order("y", y, seen.target_columns if len(seen.target_columns or ()) > 1 else None)
    rows, targets = _one_array("x", x), _one_array("y", y)
    output_shape = None if model.input_shape is None else hints.output_shape(model, rows.shape)
    validation.check_same_length("y", targets, len(rows))
    if targets is not rows and targets.dtype.kind == "f":  # an autoencoder's are checked as x
        validation.finite_range("y", targets, model.dtype, y)
    data = _inputs(model, rows, x, seen)
    data.given, data.columns = given, validation.column_names(y) or seen.target_columns
    data.output_shape = output_shape or hints.output_shape(model, rows.shape)  # the model may be newly built
    loss = loss.for_columns(data.columns)
    try:
        data.targets = loss.check_targets(targets, data.output_shape)
    except ValueError:
        data.output_shape = model.output_shape(rows.shape[1:])  # afresh: a user's layer may have another shape by now
        data.targets = loss.check_targets(targets, data.output_shape)
    weights = weighting.checked(loss, data.targets, sample_weight, data.output_shape)
    data.weights, data.position_weights, data.positions = weights
    if data.weights is not None and overrides(loss, "__call__"):
        raise ValueError(f"{loss!r} cannot weight rows, because it overrides __call__. Write rows() instead.")
    return data


def training_data(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss) -> Data:
    """`examples`, with the checks that only training needs."""
    seen, data = model._minidl.seen, examples(model, x, y, sample_weight, loss)
    if max(map(abs, data.x_range)) > 1e4 and not data.centring and not np.can_cast(data.x.dtype, data.dtype):
        hints.check_digits_survive(data.x)
    if seen.x_range is None:
        hints.check_not_trained_as_another(model)
        first = next((layer for layer in model.in_turn() if layer.state() or overrides(layer, "forward")), None)
        if isinstance(first, Dense | Conv2D):
            hints.warn_if_unscaled_pixels(data.x_range, math.prod(data.x.shape[1:]))
    columns = seen.columns
    if hasattr(x, "columns"):
        columns = _columns(model, seen) or validation.column_names(x)
    data.seen = Seen(columns, seen.target_columns or data.columns, seen.x_range, seen.split)
    return data


def hold_out(
    model: Sequential, data: Source, given: Any, fraction: float | None, steps: int | None, shuffle: bool, loss: Loss
) -> tuple[Source, Source | None]:
    """The data to train on, and the validation data if there is any."""
    if given is not None and fraction:
        raise ValueError("Give validation_data or validation_split, not both.")
    is_streamed = is_stream(given, model.input_shape, True) and not (isinstance(given, tuple) and len(given) < 4)
    _check_no_steps("validation_steps", None if is_streamed else steps)
    if fraction:
        if isinstance(data, Stream):
            raise ValueError("validation_split needs arrays. With a stream of batches, give validation_data.")
        assert data.seen is not None
        if data.seen.split is None:
            data.seen = data.seen._replace(split=SPLIT_SEED if shuffle else "tail")
        rows, held = data.seen.split_rows(len(data), fraction)
        if data.weights is not None and not (data.weights[rows].any() and data.weights[held].any()):
            raise ValueError(f"validation_split={fraction} leaves one side with only rows of weight zero.")
        return data.only(rows), data.only(held)
    if given is None:
        return data, None
    check = checker(model, loss, model._minidl.seen.after(data.first))
    if is_streamed:
        count = None if steps is None else whole("validation_steps", steps)
        return data, Stream(given, check, "validation_data", steps=count)
    if not isinstance(given, tuple | list) or len(given) not in (2, 3):
        raise ValueError("validation_data must be (x, y) or (x, y, sample_weight), or an iterable of such batches.")
    try:
        return data, check(*[*given, None][:3])
    except ValueError as error:
        raise ValueError(f"In validation_data: {error}") from None


def remember(model: Sequential, data: Data) -> None:
    """Note that the model trains on this data."""
    seen = model._minidl.seen
    if seen.x_range is None or (model.optimizer and model.optimizer.steps <= 1):
        hints.note_trained(model)
    if (now := seen.after(data)) != seen:
        set_seen(model, now)


def set_seen(model: Sequential, seen: Seen) -> None:
    """Also leave the columns and the split on a first layer with weights, for a model that starts with it."""
    model._minidl.seen = seen
    for first in model.layers[:1]:
        if not hasattr(first._minidl, "executors") and first.state():
            first._minidl.seen = Seen(seen.columns, split=seen.split)


def _columns(model: Sequential, seen: Seen) -> list[str] | None:
    first = model.leading()
    adapted_to = first.columns if isinstance(first, Standardize) else None
    if seen.columns and adapted_to and adapted_to != seen.columns:
        raise ValueError(f"The model takes the columns {seen.columns}, but Standardize was adapted to {adapted_to}.")
    return seen.columns or adapted_to


def _in_order(model: Sequential, x: Any, seen: Seen) -> Any:
    return validation.in_order("x", x, _columns(model, seen)) if hasattr(x, "columns") else x


def _inputs(model: Sequential, x: np.ndarray, table: Any, seen: Seen) -> Data:
    if model.input_shape is None:
        with model._unbuilt_on_error():
            hints.check_channels_last(model, x.shape)
            model.build_for(x.shape[1:])
            return _inputs(model, x, table, seen)
    x_range = validation.finite_range("x", x, model.dtype, table)
    if type(x) is np.ndarray and x.size <= validation.BLOCK_VALUES:
        model.check_input(x)
    elif model.takes_indices or any(overrides(layer, "check_input") for layer in model.walk()):
        for rows in validation.blocks(x):
            model.check_input(x[rows])
    if seen.x_range is not None:
        hints.warn_if_rescaled(x_range, seen.x_range, x.size)
    first = None if x.dtype == model.dtype or np.can_cast(x.dtype, model.dtype) else model.leading()
    return Data(model.dtype, x, x_range, first if type(first) is Standardize else None)
