"""Proving a layer or a loss: its gradients against finite differences, and the promises that it makes."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers import Context, Layer, Parameter
from minidl.layers.scopes import Sandbox, current
from minidl.losses import Loss, measuring
from minidl.losses.base import parameters_of
from minidl.support import Snapshot, is_ours, leaving_no_trace, overrides, trees, validation
from minidl.support.slopes import Slopes

NUDGE = 0.02
ALL = slice(None)


def check_gradients(
    subject: Layer | Loss, x: ArrayLike, targets: ArrayLike | None = None, *, training: bool = True, seed: int = 0
) -> None:
    r"""Check a layer's or a loss's gradients against $(f(x + h) - f(x - h)) / 2h$ in float64.

    A layer is checked with a random upstream gradient, for its input and for each parameter that it holds or
    reads, and is left as it was. That is done twice: as given, and with all values nudged, since weights of 0 or 1
    hide mistakes and a kink, such as ReLU's at 0, has no one slope. The check also fails if the layer changes its
    input or the upstream gradient, overwrites `.grad` rather than adding to it, keeps on `self` what belongs on
    `ctx`, turns float32 into float64, or breaks a promise of `rowwise` or `traceable`. Losses added by
    `ctx.add_loss` count too.

    Errors below about `1e-5` of the gradient, or `1e-8` of the outputs (taken as at least 1), pass.

    Args:
        subject: A layer, a whole model, or a loss.
        x: A small batch of inputs, or of outputs for a loss. In a tuple or a dict, give indices as integers.
        targets: The targets, for a loss.
        training: Whether the layer runs as in training. Its random draws are the same in each run.
        seed: For the weights of a layer that is not built, the upstream gradient and the entries sampled.

    Raises:
        AssertionError: Naming the parameter, the index and both values.
        ValueError: If there is no finite slope to compare with, as at a true-class probability of 0.

    Examples:
        >>> from minidl import Dense, Huber, check_gradients
        >>> check_gradients(Dense(3), [[0.5, -1.0]])
        >>> check_gradients(Huber(), [[0.3], [4.0]], [0, 1])
    """
    rng = np.random.default_rng(seed)
    if isinstance(subject, Layer) and targets is None:
        is_tree = trees.is_several(x)
        given = trees.mapped(
            lambda each: validation.numeric_array("x", each), list(x) if isinstance(x, tuple) and not is_tree else x
        )
        # Among several inputs, those that are given as integers or truths are indices or masks.
        whole = [each.dtype.kind != "f" for each in trees.leaves(given)] if is_tree else None
        with leaving_no_trace([*subject.walk(), *subject.state()]):
            _check_layer(subject, trees.mapped(_checked, given), whole, training, rng)
    elif isinstance(subject, Loss) and targets is not None:
        _check_loss(subject, _checked(x), targets, rng)
    else:
        raise ValueError("Write check_gradients(layer, x) or check_gradients(loss, outputs, targets).")


def _checked(values: Any) -> np.ndarray:
    array = np.array(validation.numeric_array("x", values), np.float64, order="C")
    validation.finite_range("x", array)
    return array


class _Trials:
    """Runs that change nothing. They share only `weights`: a float64 copy of each trainable parameter that is read."""

    def __init__(self, parts: list[Any], names: dict[str, Any]) -> None:
        self.users = [part for part in parts if not is_ours(type(part))]
        self.names = {id(part): name for name, part in reversed(names.items())}
        trainable = [each for each in names.values() if isinstance(each, Parameter) and each.trainable]
        self.weights = {each: each.stored.astype(np.float64) for each in trainable}

    @contextlib.contextmanager
    def one(self, dtype: type = np.float64) -> Iterator[Snapshot]:
        scope = Sandbox(dtype)
        scope.values = {parameter: value.astype(dtype) for parameter, value in self.weights.items()}
        with leaving_no_trace(self.users) as before, current.set(scope):
            yield before
        for parameter in [each for each in scope.values if each.trainable and each not in self.weights]:
            self.weights[parameter] = parameter.stored.astype(np.float64)

    def name_of(self, parameter: Parameter) -> str:
        return self.names.get(id(parameter), f"a {parameter!r} that it reads from elsewhere")


def _check_layer(layer: Layer, x: Any, whole: list[bool] | None, training: bool, rng: np.random.Generator) -> None:
    _set_dtype(layer, None)
    layer.prepare(trees.row_shapes(x), rng, np.float64)
    trials = _Trials([*layer.walk()], dict(layer.named_parts()))
    whole = whole or [_are_indices(layer, x, trials)]
    smooth = {
        name: each for (name, each), is_so in zip(trees.named("input", x).items(), whole, strict=True) if not is_so
    }
    _check_slopes(layer, x, training, rng, trials, smooth, nudged=False)
    for array in [*smooth.values(), *trials.weights.values()]:
        array += NUDGE * rng.random(array.shape) * np.where(array == 0, 1, -array)  # [0, 1] stays [0, 1]
    _check_slopes(layer, x, training, rng, trials, smooth, nudged=True)
    twice = [
        np.concatenate([each, each if is_so else each / 2]) for each, is_so in zip(trees.leaves(x), whole, strict=True)
    ]
    _check_promises(layer, x if len(trees.first(x)) > 1 else trees.filled(x, twice), training, trials)
    _set_dtype(layer, np.dtype(np.float32))
    with trials.one(np.float32), np.errstate(all="ignore"):
        y = layer.forward(trees.mapped(np.float32, x), ctx := Context(training, 0).child(0, layer))
        _check_stays_float32(f"{type(layer).__name__}.forward", *trees.leaves(y), *ctx._shared.losses)
        x_grad = layer.backward(trees.mapped(np.ones_like, y), ctx)
        _check_stays_float32(f"{type(layer).__name__}.backward", *trees.leaves(x_grad))


def _set_dtype(layer: Layer, dtype: np.dtype | None) -> None:
    for each in layer.walk():
        vars(each)["dtype"] = dtype


def _are_indices(layer: Layer, x: np.ndarray, trials: _Trials) -> bool:
    """A user's layer may hand its input to an Embedding without saying so."""
    if layer.takes_indices or not any(each.takes_indices for each in layer.walk()):
        return layer.takes_indices
    try:
        with trials.one():
            layer.forward(x + 1e-6, Context(rng=0).child(0, layer))
    except ValueError:
        return True
    return False


def _check_slopes(
    layer: Layer,
    x: Any,
    training: bool,
    rng: np.random.Generator,
    trials: _Trials,
    smooth: dict[str, np.ndarray],
    nudged: bool,
) -> None:
    name, seed = type(layer).__name__, int(rng.integers(2**32))
    shares = np.random.default_rng(seed).random(len(trees.first(x)))

    def new_context() -> Context:
        root = Context(training, seed)
        root.shares = shares
        return root.child(0, layer)

    def outputs() -> list[Any]:
        ctx = new_context()
        with trials.one():
            return [trees.mapped(np.array, layer.forward(x, ctx)), *ctx._shared.losses]

    def terms() -> np.ndarray:
        y, *added = outputs()
        return np.concatenate(
            [*trees.leaves(trees.mapped(lambda a, b: np.ravel(a * b), y, upstream)), *(rows * shares for rows in added)]
        )

    def gradients(needs_input_grad: bool = True, interrupted: bool = False, start: float = 0) -> list[Any]:
        with trials.one():
            layer.forward(x, ctx := new_context())
            if interrupted:
                layer.forward(
                    trees.mapped(lambda each: each[::-1].copy(), x), Context(training, seed + 1).child(0, layer)
                )
            ctx.needs_input_grad = needs_input_grad
            for parameter, value in parameters.items():
                parameter.grad = np.full_like(value, start)
            with (
                _unchanged(x, f"{name}.backward changed its input"),
                _unchanged(upstream, f"{name}.backward changed the incoming gradient"),
            ):
                x_grad = trees.mapped(copy.copy, layer.backward(upstream, ctx))
            return [x_grad, *(parameter.grad - start for parameter in parameters)]

    with _unchanged(x, f"{name}.forward changed its input"):
        y = outputs()[0]
    for first, again in zip(trees.leaves(y), trees.leaves(outputs()[0]), strict=True):
        if first.dtype != np.float64 and not (trees.is_tree(y) and first.dtype == bool):
            raise AssertionError(f"{name}.forward turned float64 into {first.dtype}. Keep the input's dtype.")
        if not np.allclose(first, again, rtol=1e-13, atol=0, equal_nan=True):
            raise AssertionError(f"{name}.forward differs from run to run. Draw random numbers from ctx.rng.")
    upstream, parameters = trees.mapped(lambda each: rng.standard_normal(each.shape), y), dict(trials.weights)
    x_grad, *grads = gradients()
    for parameter, grad, added in zip(parameters, grads, gradients(start=1)[1:], strict=True):
        if not np.allclose(grad, added, rtol=1e-9, atol=1e-6, equal_nan=True):
            raise AssertionError(
                f"{name}.backward replaces the gradient of {trials.name_of(parameter)}: use += on .grad, since a "
                "parameter may be used more than once in a step."
            )

    slopes = Slopes(name + nudged * ", with values nudged", terms, rng, nudged)
    for label, array in smooth.items():
        slopes.compare(f"the gradient of {label}", array, trees.named("input", x_grad).get(label))
    for (parameter, value), grad in zip(parameters.items(), grads, strict=True):
        slopes.compare(f"the gradient of {trials.name_of(parameter)}", value, grad)

    if not _alike(grads, gradients(needs_input_grad=False)[1:]):
        raise AssertionError(f"{name}.backward must add to each .grad even if ctx.needs_input_grad is False.")
    again, *others = gradients(interrupted=True)
    if not _alike([*trees.leaves(x_grad), *grads], [*trees.leaves(again), *others]):
        raise AssertionError(
            f"{name}.backward is wrong if another forward comes between, as when a layer is used twice. "
            "Keep what backward needs on ctx, not on self."
        )


def _check_stays_float32(name: str, *arrays: Any) -> None:
    if any(getattr(array, "dtype", None) == np.float64 for array in arrays):
        raise AssertionError(
            f"{name} turned float32 into float64, which slows all that follows. NumPy's own arrays and numbers, such "
            "as np.ones(3) and np.sqrt(2), are float64: give them dtype=x.dtype, or write 2**0.5."
        )


def _check_promises(layer: Layer, x: Any, training: bool, trials: _Trials) -> None:
    parts, count = list(layer.walk()), len(trees.first(x))
    name = type(layer).__name__ + ", or a layer in it," * (len(parts) > 1)

    def run(rows: slice) -> tuple[list[np.ndarray], str | None]:
        """The results for these rows, and what the layer did that a replay would not."""
        seeds, rng = itertools.count(), np.random.default_rng(0)

        def uniform(shape: tuple[int, ...]) -> np.ndarray:
            draw = np.random.default_rng(next(seeds)).random
            return draw(shape, np.float32) if rows == ALL else draw((count, *shape[1:]), np.float32)[rows]

        root = Context(training, rng, uniform)
        with trials.one() as before:
            y = layer.forward(trees.mapped(lambda each: each[rows], x), root.child(0, layer))
            results = [*trees.leaves(y), *root.losses]
            if changed := before.changed():
                return results, f"changes its {changed.partition('.')[2]}"
        uses_rng = rng.random() != np.random.default_rng(0).random()
        return results, "draws from ctx.rng, not ctx.uniform or ctx.normal" if uses_rng else None

    whole, fault = run(ALL)
    if fault and all(part.traceable for part in parts):
        raise AssertionError(f"{name} says traceable = True but {fault}. A replay would not repeat that.")
    if all(part.rowwise and not (training and part.uses_batch_statistics) for part in parts):
        _check_rowwise(name, whole, lambda rows: run(rows)[0], count)


def _check_loss(loss: Loss, outputs: np.ndarray, targets: ArrayLike, rng: np.random.Generator) -> None:
    trials = _Trials([loss], parameters_of(loss))

    def value() -> np.ndarray:
        with trials.one():
            return np.array(loss(outputs, targets)[0])

    with _unchanged(outputs, f"{loss!r} changed its outputs"):
        slopes = Slopes(repr(loss), value, rng, judges_kinks=True)
    with trials.one() as before:
        grad, changed = np.array(loss(outputs, targets)[1]), before.changed()
        grads = {parameter: parameter.grad for parameter in trials.weights}
    slopes.compare("the gradient of outputs", outputs, grad)
    for parameter, its_grad in grads.items():
        slopes.compare(f"the gradient of {trials.name_of(parameter)}", trials.weights[parameter], its_grad)

    with trials.one(np.float32), np.errstate(all="ignore"):
        _check_stays_float32(f"{loss!r}, in its gradient,", loss(outputs.astype(np.float32), targets)[1])
    if loss.traceable and changed:
        raise AssertionError(
            f"{loss!r} says traceable = True but changes its {changed.partition('.')[2]}. "
            "A replay would not repeat that."
        )
    if loss.rowwise and not overrides(loss, "__call__") and len(outputs) > 1:
        checked = loss.check_targets(validation.numeric_array("y", targets), outputs.shape[1:]).astype(np.float64)

        def run(rows: slice) -> list[np.ndarray]:
            with trials.one():
                return [*measuring.by_rows(loss, outputs[rows], checked[rows], np.ones(len(outputs))[rows])[:2]]

        _check_rowwise(repr(loss), run(ALL), run, len(outputs))


def _check_rowwise(name: str, whole: list[np.ndarray], run: Callable[[slice], list[np.ndarray]], count: int) -> None:
    complaint = AssertionError(
        f"{name} says rowwise = True, but a row's result changes when the batch is split. Leave rowwise out if it "
        "looks across rows or counts them, and draw from ctx.uniform or ctx.normal, with the rows first."
    )
    for rows in (slice(0, 1), slice(1, count)):
        try:
            pieces = run(rows)
        except (ValueError, IndexError) as error:
            raise complaint from error
        for piece, array in zip(pieces, whole, strict=True):
            scale = 1e-9 * np.abs(array).max(initial=0)
            if piece.shape != array[rows].shape or not np.allclose(piece, array[rows], rtol=1e-7, atol=scale):
                raise complaint


def _alike(these: list[Any], those: list[Any]) -> bool:
    return all(a is b or np.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in zip(these, those, strict=True))


@contextlib.contextmanager
def _unchanged(arrays: Any, complaint: str) -> Iterator[None]:
    before = trees.mapped(np.copy, arrays)
    yield
    if not all(trees.leaves(trees.mapped(np.array_equal, arrays, before))):
        raise AssertionError(f"{complaint}. Make a new array instead.")
