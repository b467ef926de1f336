"""Turning what a user passes into `Data`. All is checked here, once, and nothing large is copied."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.engine import hints
from minidl.engine.data import SPLIT_SEED, Arrays, Data, Seen
from minidl.engine.streams import Source, Stream, is_stream, parts_of
from minidl.layers import Conv2D, Dense, Standardize
from minidl.losses import Loss, Objective, weighting
from minidl.losses.objective import Pursuit
from minidl.losses.several import Several, members_of
from minidl.support import overrides, trees, validation, whole
from minidl.support.sparse import SparseRows
from minidl.support.trees import Tree, is_several

if TYPE_CHECKING:
    from minidl.sequential import Sequential


def input_source(model: Sequential, x: Any) -> Source:
    """Inputs with no targets: arrays, or a stream of batches."""
    if type(x) is np.ndarray or not is_stream(x, model.input_shape, has_targets=False):
        return inputs(model, x)
    return Stream(x, lambda batch: inputs(model, _x_in(batch, model.input_shape)), "x", is_split=False)


def _x_in(batch: Any, input_shape: Tree) -> Any:
    """`predict` also takes the batches that `fit` does, which begin with their x."""
    if not isinstance(batch, tuple | list) or not 0 < len(batch) < 4:
        return batch
    if type(input_shape) is tuple and trees.is_tree(input_shape):  # the batch may be x itself
        return tuple(batch[0] if isinstance(batch[0], tuple | list) else batch)
    return batch[0] if is_several(batch[0]) or len(getattr(batch[0], "shape", ())) else batch


def source(
    model: Sequential, loss: Loss, check: Callable[..., Data], x: Any, y: Any, weights: Any, steps: int | None = None
) -> Source:
    """Arrays or a stream of batches, as `check(x, y, sample_weight)` makes them."""
    if y is None and weights is None and _is_streamed(model, loss, x):
        count = None if steps is None else whole("steps_per_epoch", steps)
        return Stream(x, check, "x", needs_y=not isinstance(loss, Objective), steps=count, goes_on=True)
    if y is None and not isinstance(loss, Objective):
        raise ValueError("Give y as well, or give as x an iterable of batches: (x, y) or (x, y, sample_weight).")
    _check_no_steps("steps_per_epoch", steps)
    return check(x, y, weights)


def _is_streamed(model: Sequential, loss: Loss, x: Any) -> bool:
    if isinstance(loss, Objective) and isinstance(x, list) and x:
        return is_several(x[0]) or bool(getattr(x[0], "shape", ())[1:]) or is_stream(x, None, has_targets=True)
    return is_stream(x, model.input_shape, has_targets=True)


def _check_no_steps(name: str, steps: int | None) -> None:
    if steps is not None:
        raise ValueError(f"{name} is for a stream of batches. Arrays are gone through whole: leave it out.")


def checker(model: Sequential, loss: Loss, seen: Seen | None = None) -> Callable[..., Data]:
    """`examples` for this model and loss."""
    return functools.partial(examples, model, loss=loss, seen=seen)


def training_source(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, steps: int | None) -> Source:
    """What to train on. A stream's later batches must have the columns of its first."""
    given = source(model, loss, functools.partial(training_data, model, loss=loss), x, y, sample_weight, steps)
    if isinstance(given, Stream) and given.first.seen:
        given.check = checker(model, loss, given.first.seen)
    return given


def _as_tree(name: str, values: Any, form: Tree = None, whose: str = "") -> Tree:
    """A user's array, or tuple or dict of them. Their keys are put in the order of `form`'s."""
    if is_several(values) or (type(values) is type(form) is tuple and trees.is_tree(form)):
        members = {key: _as_tree(name, member) for key, member in _members(name, values)}
        values = members if isinstance(values, Mapping) else tuple(members.values())
    elif isinstance(values, tuple):
        values = list(values)  # of numbers
    return values if form is None else trees.in_form_of(form, name, values, whose)


def _members(name: str, values: Any) -> Any:
    if not isinstance(values, Mapping):
        return enumerate(values)
    if not values or not all(isinstance(key, str) for key in values):
        raise ValueError(f"{name} is a dict, whose keys must be the names of its arrays, but they are {[*values]}.")
    return values.items()


def _numeric(name: str, tree: Tree, seen: Seen, columns: list[str] | None) -> tuple[Arrays, Arrays]:
    """By name, each member with its columns in the order of training, and as an array of numbers."""
    tables, arrays = {key: table for key, table in trees.named(name, tree).items() if table is not None}, {}
    for key, table in tables.items():
        if hasattr(table, "columns"):
            tables[key] = table = validation.in_order(key, table, columns if key == name else seen.columns_of(key))
        arrays[key] = validation.numeric_array(key, table)
    return tables, arrays


def inputs(model: Sequential, x: Any, seen: Seen | None = None, needs_shape: bool = False) -> Data:
    """Check `x`, and build the model for it if that is still to do."""
    built = model.input_shape
    data = _rows_of(
        model,
        x if type(x) is np.ndarray and not trees.is_tree(built) else _as_tree("x", x, built, "the model takes"),
        seen,
    )
    if built is None:
        with model._unbuilt_on_error():
            hints.check_channels_last(model, data)
            model.build_for(data.input_shape)
            return inputs(model, x, seen, needs_shape)
    if data.input_shape != built:
        # Code that has promised nothing is run on real rows alone, if their shapes can wait until then.
        data.shape_is_checked = needs_shape or model._minidl.executors.watch(model).has_promised
        (hints.output_shape if data.shape_is_checked else hints.check_features)(model, data)
    _check_values(model, data)
    x = data.arrays.get("x")
    if x is not None and x.dtype != model.dtype and not np.can_cast(x.dtype, model.dtype):
        data.centring = first if type(first := model.leading()) is Standardize else None
    if isinstance(x, SparseRows) and type(next(model.in_turn(), None)) is Dense:
        x.prefer_entries()
    return data


def _rows_of(model: Sequential, x: Tree, seen: Seen | None) -> Data:
    """Arrays of finite numbers, with equally many rows."""
    seen = seen or model._minidl.seen
    if type(x) is np.ndarray:
        x = validation.numeric_array("x", x)
        return Data(
            model.dtype, {"x": x}, x.shape[1:], validation.finite_range("x", x, model.dtype), x.size, seen.x_range
        )
    for key, member in trees.named("x", x).items():
        if member is None:
            validation.numeric_array(key, member)  # which refuses it
    tables, arrays = _numeric("x", x, seen, _columns(model, seen) if hasattr(x, "columns") else None)
    _check_same_rows(arrays, arrays)
    ends = [
        end for key, array in arrays.items() for end in validation.finite_range(key, array, model.dtype, tables[key])
    ]
    shapes, size = trees.row_shapes(trees.filled(x, arrays.values())), sum(each.size for each in arrays.values())
    return Data(model.dtype, arrays, shapes, (min(ends), max(ends)), size, seen.x_range)


def _check_same_rows(inputs: Arrays, arrays: Arrays) -> None:
    name, first = next(iter(inputs.items()))
    for key, array in arrays.items():
        if len(array) != len(first):
            advice = " (For one sample, pass x[None].)" * (name == "x")
            raise ValueError(f"{name} has {len(first)} rows but {key} has {len(array)}; they must match.{advice}")


def _check_values(model: Sequential, data: Data) -> None:
    x = data.x
    if type(x) is np.ndarray and data.size <= validation.BLOCK_VALUES:
        model.check_input(x)
    elif model._minidl.executors.watch(model).checks_values:
        for rows in data.blocks():
            model.check_input(trees.mapped(lambda array, rows=rows: array[rows], x))
    if data.trained_range is not None:
        hints.warn_if_rescaled(data.x_range, data.trained_range, data.size)


def examples(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss, seen: Seen | None = None) -> Data:
    """Check `x`, and `y` as targets of this loss."""
    seen, given = seen or model._minidl.seen, (x, y, sample_weight)
    x = _as_tree("x", x, None if isinstance(loss, Objective) else model.input_shape, "the model takes")
    y = _as_tree("y", y)
    validation.check_same_order(**trees.named("x", x), **trees.named("y", y), sample_weight=sample_weight)
    data = _rows_of(model, x, seen) if isinstance(loss, Objective) else inputs(model, x, seen, needs_shape=True)
    data.given = given
    columns = seen.target_columns if len(seen.target_columns or ()) > 1 else None
    tables, targets = ({}, {}) if y is None else _numeric("y", y, seen, columns)
    _check_same_rows(data.arrays, targets)
    data.columns = validation.column_names(tables.get("y")) or seen.target_columns
    for key, array in targets.items():
        if array.dtype.kind == "f" and array is not data.arrays.get("x"):  # an autoencoder's are checked as x
            validation.finite_range(key, array, model.dtype, tables[key])
    if isinstance(loss, Objective):
        _for_objective(model, loss, data, None if y is None else trees.filled(y, targets.values()), sample_weight)
        return data
    data.output_shape, loss = hints.output_shape(model, data), loss.for_columns(data.columns)
    try:
        _add_targets(data, loss, targets, sample_weight)
    except ValueError:
        data.output_shape = model.output_shape(data.input_shape)  # afresh: a user's layer may have changed its shape
        _add_targets(data, loss, targets, sample_weight)
    return data


def _for_objective(model: Sequential, objective: Objective, data: Data, y: Tree, sample_weight: Any) -> None:
    data.output_shape = None if y is None else trees.row_shapes(y)
    data.arrays |= {} if y is None else trees.named("targets", y)
    if sample_weight is not None:
        data.weights = weighting.usable(validation.sample_weights(sample_weight, len(data)))
    data.outputs = {"": weighting.Weights(data.weights)}
    if model.input_shape is None:
        shapes = (data.input_shape,) if y is None else (data.input_shape, data.output_shape)
        with model._unbuilt_on_error():
            Pursuit(objective, model).prepare(shapes, model.rng)


def _add_targets(data: Data, loss: Loss, targets: Arrays, sample_weight: Any) -> None:
    shapes, members = trees.named("", data.output_shape), members_of(loss)
    if isinstance(loss, Several) or trees.is_tree(data.output_shape):
        trees.in_form_of(data.output_shape, "loss", getattr(loss, "losses", loss), "the model's output is")
    wanted = [f"y{key}" for key in members]
    if odd := [name for name in [*wanted, *targets] if name not in targets or name not in wanted]:
        raise ValueError(f"The targets are {', '.join(targets)}, but the loss takes {', '.join(wanted)}: see {odd[0]}.")
    is_by_output = isinstance(loss, Several) and is_several(sample_weight)
    each_own = trees.named("", _as_tree("sample_weight", sample_weight)) if is_by_output else {}
    if unknown := [key for key in each_own if key not in members]:
        raise ValueError(f"There is sample_weight{unknown[0]}, but the loss takes {', '.join(wanted)}.")
    if isinstance(loss, Several) and sample_weight is not None and not each_own:
        data.weights = weighting.usable(validation.sample_weights(sample_weight, len(data)))

    data.outputs = {}
    for key in [key for key in shapes if key in members]:
        member = members[key][0]
        try:
            checked = data.arrays["targets" + key] = member.check_targets(targets["y" + key], shapes[key])
            weights = weighting.checked(member, checked, each_own.get(key) if each_own else sample_weight, shapes[key])
        except ValueError as error:
            raise (type(error)(f"For y{key}: {error}") if key else error) from None
        if weights.of_rows is not None and overrides(member, "__call__"):
            raise ValueError(f"{member!r} cannot weight rows, because it overrides __call__. Write rows() instead.")
        data.outputs[key] = weights
        if weights.of_positions is not None:
            data.arrays["weights" + key] = weights.of_positions
        if not key:
            data.weights = weights.of_rows
        elif weights.of_rows is not None:  # a row's share of the batch is multiplied by this for one output
            shared = 1.0 if data.weights is None else np.maximum(data.weights / data.weights.mean(), 1e-300)
            data.arrays["factors" + key] = weights.of_rows / weights.of_rows.mean() / shared


def training_data(model: Sequential, x: Any, y: Any, sample_weight: Any, loss: Loss) -> Data:
    """`examples`, with the checks that only training needs."""
    seen, data = model._minidl.seen, examples(model, x, y, sample_weight, loss)
    if max(map(abs, data.x_range)) > 1e4 and not data.centring:
        for array in trees.leaves(data.x):
            if not np.can_cast(array.dtype, data.dtype):
                hints.check_digits_survive(array)
    if seen.x_range is None:
        hints.check_not_trained_as_another(model)
        first = next((layer for layer in model.in_turn() if layer.state() or overrides(layer, "forward")), None)
        if isinstance(first, Dense | Conv2D) and "x" in data.arrays:
            hints.warn_if_unscaled_pixels(data.x_range, trees.size(data.input_shape))
    columns, of_members = seen.columns, seen.of_members
    if hasattr(x, "columns"):
        columns = _columns(model, seen) or validation.column_names(x)
    if of_members is None and (is_several(x) or is_several(y)):
        members = trees.named("x", _as_tree("x", x)) | trees.named("y", _as_tree("y", y))
        of_members = {key: names for key, table in members.items() if (names := validation.column_names(table))}
    data.seen = Seen(columns, seen.target_columns or data.columns, seen.x_range, seen.split, of_members)
    return data


def hold_out(
    model: Sequential, data: Source, given: Any, fraction: float | None, steps: int | None, shuffle: bool, loss: Loss
) -> tuple[Source, Source | None]:
    """The data to train on, and the validation data if there is any."""
    if given is not None and fraction:
        raise ValueError("Give validation_data or validation_split, not both.")
    is_streamed = _is_streamed(model, loss, given) and not (isinstance(given, tuple) and len(given) < 4)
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
        return data, Stream(given, check, "validation_data", needs_y=not isinstance(loss, Objective), steps=count)
    if isinstance(loss, Objective):
        # With no targets, a tuple of arrays is x itself.
        is_x = data.first.output_shape is None and is_several(given) and not is_several(next(iter(given)))
        is_x = is_x and trees.is_tree(data.first.input_shape)
        given = (given, None) if is_x else parts_of(given, needs_y=False)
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
