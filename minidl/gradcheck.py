"""Proving a layer or a loss: its gradients against finite differences, and the promises that it makes."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers import Context, Layer, Parameter
from minidl.losses import Loss
from minidl.support import Configurable, substituted, validation
from minidl.support.slopes import Slopes

NUDGE = 0.02
ALL = slice(None)


def check_gradients(
    subject: Layer | Loss, x: ArrayLike, targets: ArrayLike | None = None, *, training: bool = True, seed: int = 0
) -> None:
    r"""Check a layer's or a loss's gradients against $(f(x + h) - f(x - h)) / 2h$ in float64.

    A layer is checked on a copy, with a random upstream gradient, for its input and for each parameter. That
    is done twice: as given, and with all values nudged, since weights of 0 or 1 hide mistakes and a kink,
    such as ReLU's at 0, has no one slope. The check also fails if the layer changes its input or the upstream
    gradient, overwrites `.grad` rather than adding to it, keeps on `self` what belongs on `ctx`, turns float32
    into float64, or breaks a promise of `rowwise` or `traceable`. Losses added by `ctx.add_loss` count too.

    Errors below about `1e-5` of the gradient, or `1e-8` of the outputs (taken as at least 1), pass.

    Args:
        subject: A layer, a whole model, or a loss.
        x: A small batch of inputs, or of outputs for a loss.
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
    rng, x = np.random.default_rng(seed), np.array(validation.numeric_array("x", x), np.float64, order="C")
    validation.finite_range("x", x)
    if isinstance(subject, Layer) and targets is None:
        layer = _built(subject, x, rng, np.float64)
        # A user's layer may hand its input to an Embedding without saying so.
        is_indices = layer.takes_indices or (
            any(each.takes_indices for each in layer.walk()) and _are_indices(layer, x)
        )
        _check_layer(layer, x, training, rng, is_indices, nudged=False)
        for array in [x] * (not is_indices) + [parameter.value for parameter in layer.parameters()]:
            array += NUDGE * rng.random(array.shape) * np.where(array == 0, 1, -array)  # [0, 1] stays [0, 1]
        _check_layer(layer, x, training, rng, is_indices, nudged=True)
        _check_layer_promises(layer, x if len(x) > 1 else np.concatenate([x, x if is_indices else x / 2]), training)
        _check_float32(_built(layer, x, rng, np.float32), x.astype(np.float32), training)
    elif isinstance(subject, Loss) and targets is not None:
        with _unchanged(x, f"{subject!r} changed its outputs"):
            grad = np.array(subject(x, targets)[1])
        slopes = Slopes(repr(subject), lambda: np.array(subject(x, targets)[0]), rng, judges_kinks=True)
        slopes.compare("the gradient of outputs", x, grad)
        _check_loss_promises(subject, x, targets)
    else:
        raise ValueError("Write check_gradients(layer, x) or check_gradients(loss, outputs, targets).")


def _built(subject: Layer, x: np.ndarray, rng: np.random.Generator, dtype: type) -> Layer:
    layer = copy.deepcopy(subject)
    for each in layer.walk():
        vars(each)["dtype"] = None
    layer.prepare(x.shape[1:], rng, dtype)
    return layer


def _are_indices(layer: Layer, x: np.ndarray) -> bool:
    try:
        copy.deepcopy(layer).forward(x + 1e-6, Context(rng=0).child(0, layer))
    except ValueError:
        return True
    return False


def _check_layer(
    layer: Layer, x: np.ndarray, training: bool, rng: np.random.Generator, is_indices: bool, nudged: bool
) -> None:
    name, seed, parameters = type(layer).__name__, int(rng.integers(2**32)), layer.parameters()
    shares = np.random.default_rng(seed).random(len(x))

    def forward() -> tuple[Layer, Context, np.ndarray]:
        # Each run gets its own copy of all but the parameters, so none sees the statistics of another.
        twin = substituted(layer, {parameter: parameter for parameter in parameters})
        root = Context(training, seed)
        root.shares, ctx = shares, root.child(0, twin)
        return twin, ctx, twin.forward(x, ctx)

    def terms() -> np.ndarray:
        _, ctx, y = forward()
        return np.concatenate([np.ravel(y * upstream), *(rows * shares for rows in ctx._shared.losses)])

    def gradients(needs_input_grad: bool = True, interrupted: bool = False, start: float = 0) -> list[Any]:
        twin, ctx, _ = forward()
        if interrupted:
            twin.forward(x[::-1].copy(), Context(training, seed + 1).child(0, twin))
        ctx.needs_input_grad = needs_input_grad
        for parameter in parameters:
            parameter.grad = np.full_like(parameter.value, start)
        with (
            _unchanged(x, f"{name}.backward changed its input"),
            _unchanged(upstream, f"{name}.backward changed the incoming gradient"),
        ):
            x_grad = copy.copy(twin.backward(upstream, ctx))
        return [x_grad, *(parameter.grad - start for parameter in parameters)]

    with _unchanged(x, f"{name}.forward changed its input"):
        y = np.array(forward()[2])
    if y.dtype != np.float64:
        raise AssertionError(f"{name}.forward turned float64 into {y.dtype}. Keep the input's dtype.")
    if not np.allclose(y, forward()[2], rtol=1e-13, atol=0, equal_nan=True):
        raise AssertionError(f"{name}.forward differs from run to run. Draw random numbers from ctx.rng.")
    upstream = rng.standard_normal(y.shape)
    x_grad, *grads = gradients()
    paths = {id(part): path for path, part in reversed(list(layer.named_parts()))}
    for parameter, grad, added in zip(parameters, grads, gradients(start=1)[1:], strict=True):
        if not np.allclose(grad, added, rtol=1e-9, atol=1e-6, equal_nan=True):
            raise AssertionError(
                f"{name}.backward replaces the gradient of {paths[id(parameter)]}: use += on .grad, since a "
                "parameter may be used more than once in a step."
            )

    slopes = Slopes(name + nudged * ", with values nudged", terms, rng, nudged)
    if not is_indices:
        slopes.compare("the gradient of input", x, x_grad)
    for parameter, grad in zip(parameters, grads, strict=True):
        slopes.compare(f"the gradient of {paths[id(parameter)]}", parameter.value, grad)

    if not _alike(grads, gradients(needs_input_grad=False)[1:]):
        raise AssertionError(f"{name}.backward must add to each .grad even if ctx.needs_input_grad is False.")
    if not _alike([x_grad, *grads], gradients(interrupted=True)):
        raise AssertionError(
            f"{name}.backward is wrong if another forward comes between, as when a layer is used twice. "
            "Keep what backward needs on ctx, not on self."
        )


def _check_float32(layer: Layer, x: np.ndarray, training: bool) -> None:
    ctx = Context(training, 0).child(0, layer)
    with np.errstate(all="ignore"):
        y = layer.forward(x, ctx)
        _check_stays_float32(f"{type(layer).__name__}.forward", y, *ctx._shared.losses)
        _check_stays_float32(f"{type(layer).__name__}.backward", layer.backward(np.ones_like(y), ctx))


def _check_stays_float32(name: str, *arrays: Any) -> None:
    if any(getattr(array, "dtype", None) == np.float64 for array in arrays):
        raise AssertionError(
            f"{name} turned float32 into float64, which slows all that follows. NumPy's own arrays and numbers, such "
            "as np.ones(3) and np.sqrt(2), are float64: give them dtype=x.dtype, or write 2**0.5."
        )


def _check_layer_promises(layer: Layer, x: np.ndarray, training: bool) -> None:
    parts = list(layer.walk())
    name = type(layer).__name__ + ", or a layer in it," * (len(parts) > 1)

    def run(rows: slice, twin: Layer) -> tuple[list[np.ndarray], bool]:
        """The results for these rows, and whether `ctx.rng` was drawn from."""
        seeds, rng = itertools.count(), np.random.default_rng(0)

        def uniform(shape: tuple[int, ...]) -> np.ndarray:
            draw = np.random.default_rng(next(seeds)).random
            return draw(shape, np.float32) if rows == ALL else draw((len(x), *shape[1:]), np.float32)[rows]

        root = Context(training, rng, uniform)
        results = [twin.forward(x[rows], root.child(0, twin)), *root.losses]
        return results, rng.random() != np.random.default_rng(0).random()

    twin = copy.deepcopy(layer)
    before = _contents(twin)
    whole, uses_rng = run(ALL, twin)
    changed = _changed(before, twin)
    if all(part.traceable for part in parts) and (changed or uses_rng):
        fault = f"changes its {changed}" if changed else "draws from ctx.rng, not ctx.uniform or ctx.normal"
        raise AssertionError(f"{name} says traceable = True but {fault}. A replay would not repeat that.")
    if all(part.rowwise and not (training and part.uses_batch_statistics) for part in parts):
        _check_rowwise(name, whole, lambda rows: run(rows, copy.deepcopy(layer))[0], len(x))


def _check_loss_promises(loss: Loss, outputs: np.ndarray, targets: ArrayLike) -> None:
    with np.errstate(all="ignore"):
        _check_stays_float32(f"{loss!r}, in its gradient,", loss(outputs.astype(np.float32), targets)[1])
    twin = copy.deepcopy(loss)
    before = _contents(twin)
    twin(outputs, targets)
    if loss.traceable and (changed := _changed(before, twin)):
        raise AssertionError(
            f"{loss!r} says traceable = True but changes its {changed}. A replay would not repeat that."
        )
    if loss.rowwise and loss.by_rows and len(outputs) > 1:
        checked = loss.check_targets(validation.numeric_array("y", targets), outputs.shape[1:]).astype(np.float64)

        def run(rows: slice) -> list[np.ndarray]:
            return [*loss.weighted(outputs[rows], checked[rows], np.ones(len(outputs))[rows])]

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


def _contents(value: Any, path: str = "", depth: int = 0) -> dict[str, Any]:
    """All that an object holds, by path, in a form that can be compared."""
    if isinstance(value, Parameter):
        return {path: id(value.value)}  # a change in place is replayed, but an assignment is not
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return {path: copy.deepcopy(value).bytes(8)}
    if not isinstance(value, Configurable | list | tuple | dict) or depth > 50:
        return {path: value.tobytes() if isinstance(value, np.ndarray) else repr(value)}
    items = (
        vars(value) if isinstance(value, Configurable) else value if isinstance(value, dict) else dict(enumerate(value))
    )
    found = (_contents(item, f"{path}.{key}".lstrip("."), depth + 1) for key, item in items.items())
    return {key: content for each in found for key, content in each.items()}


def _changed(before: dict[str, Any], owner: Configurable) -> str | None:
    after = _contents(owner)
    return next((path for path in before | after if before.get(path) != after.get(path)), None)


def _alike(these: list[Any], those: list[Any]) -> bool:
    return all(a is b or np.allclose(a, b, rtol=1e-9, atol=1e-12) for a, b in zip(these, those, strict=True))


@contextlib.contextmanager
def _unchanged(array: np.ndarray, complaint: str) -> Iterator[None]:
    before = array.copy()
    yield
    if not np.array_equal(array, before):
        raise AssertionError(f"{complaint}. Make a new array instead.")
