"""Running a model on checked data. A function that raises leaves the model as it was."""

import contextlib
import copy
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.engine import backend, chunks, hints, rounding, step
from minidl.engine.cache import Executor
from minidl.engine.data import Arrays, Data
from minidl.engine.plan import Plan, Task
from minidl.engine.state import TrainingState
from minidl.engine.streams import Source
from minidl.layers import Context, Layer, Standardize
from minidl.layers.containers import Chain
from minidl.layers.scopes import Pass, Recalling, current
from minidl.layers.sizes import values_per_row
from minidl.layers.steps import without_padding
from minidl.losses import Loss
from minidl.losses.several import Several
from minidl.optimizers.packing import Layout, Pack
from minidl.support import is_ours, leaving_no_trace, trees
from minidl.support.threads import single_threaded_blas
from minidl.support.trees import Tree
from minidl.support.validation import all_finite

if TYPE_CHECKING:
    from minidl.sequential import Sequential


class DivergenceError(ValueError, ArithmeticError):
    """The loss or the weights stopped being finite. The model keeps the weights from before that step.

    Examples:
        >>> from minidl import SGD, Dense, DivergenceError, MeanSquaredError, Sequential
        >>> model = Sequential([Dense(1)], loss=MeanSquaredError(), optimizer=SGD(9))
        >>> try:
        ...     model.fit([[9]], [1], epochs=99, verbose=False)
        ... except DivergenceError:
        ...     print("lower the learning rate")
        lower the learning rate
    """


def executor_for(model: Sequential, data: Data, loss: Loss | None = None, **wants: Any) -> Executor:
    """What runs the layers, and perhaps a loss, on rows like these. `wants` are fields of a `Task`."""
    task = Task(data.input_shape, data.output_shape, data.centring is not None, data.filled, **wants)
    return model._minidl.executors.get(model, task, loss, data.columns)


def trainer_for(model: Sequential, data: Data, loss: Loss | None, **wants: bool) -> Executor:
    """The executor that trains, provided that anything can learn."""
    executor = executor_for(model, data, loss, training=True, **wants)
    if not executor.plan.learners:
        fix = "All its parameters are frozen: set trainable = True on" if model.state() else "Give it"
        raise ValueError(f"Nothing in this model can learn. {fix} a layer with weights.")
    return executor


def _rounded(model: Sequential, data: Data, loss: Loss | None, training: bool = False) -> rounding.Rounded | None:
    """Sequences for the kernels may be better off at a length that they share with others."""
    is_sequence = len(data.input_shape) == (1 if model.layers and model.layers[0].takes_indices else 2)
    if not is_sequence or trees.is_tree(data.input_shape) or not backend.compiled(model.dtype):
        return None
    executors = model._minidl.executors
    return executors.rounding(model).of(data, loss, training, functools.partial(executors.output_shape, model))


def take_steps(model: Sequential, data: Data, batches: np.ndarray, where: str, **wants: bool) -> Arrays:
    """Take a step for each row of `batches`, or none if any fails. Gives the plan's results."""
    optimizer = model.optimizer
    assert optimizer is not None
    if rounded := optimizer.traceable and _rounded(model, data, model.loss, training=True):
        data = rounded.data
    executor = trainer_for(model, data, model.loss, **wants)
    if optimizer.pack(executor.plan.learners):
        executor = trainer_for(model, data, model.loss, **wants)  # packing moved the weights
    plan, packs = executor.plan, optimizer._minidl.packs
    if plan.statistics and any(isinstance(layer, Standardize) and not layer.adapted for layer in model.walk()):
        raise ValueError("Standardize has not seen the data yet: call its .adapt(x) first.")
    for pack in packs:
        pack.clear_gradients()  # which an open loop left behind
    owners = () if is_ours(type(optimizer)) else [optimizer]
    before = TrainingState.snapshot(model, [*plan.learners, *plan.statistics], owners)
    try:
        with np.errstate(all="ignore"):
            results = executor.train(data, batches, packs, optimizer, model.rng)
        loose = [results["losses"], *[each.stored for each in plan.statistics]]
        is_refused = "refused" in results and results["refused"].any()
        if all(map(all_finite, loose)) and all(map(Pack.is_finite, packs)) and not is_refused:
            return rounded.cut_back(results) if rounded else results
    except BaseException as error:
        before.restore(model)
        model.zero_grad()
        hints.name_stray(error, plan.users_parts)
        raise
    before.restore(model)
    model.zero_grad()
    cause = _cause_of_divergence(model, executor, data, batches[0]) if len(batches) == 1 else ""
    raise DivergenceError(
        f"Training diverged at {where}: the loss or the weights were no longer finite. "
        f"The model keeps its weights from before that step. {cause}"
    )


def _cause_of_divergence(model: Sequential, executor: Executor, data: Data, rows: np.ndarray) -> str:
    """Found by running the step again in NumPy, which also raises for any value that a layer refuses."""
    plan, ctx = executor.plan, Context(True, copy.deepcopy(model.rng))
    batch = data.batch(rows) | {"shares": data.shares(rows[None])[0]}
    grads = {each: np.zeros_like(each.stored) for each in plan.learners}
    with leaving_no_trace([*plan.users_parts, *plan.statistics]), np.errstate(all="ignore"), Pass(grads):
        return hints.first_not_finite(model, plan.objective or plan.loss, lambda: step.learn(plan, ctx, batch))


def gradients_on(model: Sequential, data: Data, loss: Loss, training: bool) -> list[np.ndarray]:
    """The gradient over all the rows for each of the model's parameters."""
    executor = executor_for(model, data, loss, training=training, all_gradients=True, with_outputs=False)
    if not (plan := executor.plan).learners:
        return []
    layout = Layout([*plan.learners])
    try:
        with leaving_no_trace([*plan.users_parts, *plan.statistics]):
            executor.train(data.weighed(), data.rows[None], [layout], None, copy.deepcopy(model.rng))
    except ValueError as error:
        hints.name_stray(error, plan.users_parts)
        raise
    _, grads = layout.gradients(0)
    return [grads[parameter] for parameter in model.parameters()]


@contextlib.contextmanager
def showing_gradients(model: Sequential) -> Iterator[None]:
    """A block in which each `.grad` is that of the last step, which had `keeps_gradients`."""
    packs = model.optimizer._minidl.packs if model.optimizer else []
    for pack in packs:
        pack.flat[1] = pack.kept_gradients
    try:
        yield
    finally:
        for pack in packs:
            for parameter in pack.parameters:
                parameter.stored_grad[...] = 0


def outputs_for(model: Sequential, source: Source, batch_size: int | None) -> Tree:
    """The outputs for all the rows, in new arrays."""
    if isinstance(source, Data):
        if source.shape_is_checked:
            return Plan.outputs_in(*infer(model, source, None, batch_size))
        with hints.checking_shape(model, source):
            return Plan.outputs_in(*infer(model, source, None, batch_size))
    outputs = [outputs_for(model, data, batch_size) for data in source.pieces()]
    if len(shapes := {str(trees.row_shapes(each)) for each in outputs}) > 1:
        raise ValueError(
            f"The batches give outputs of shapes {', '.join(sorted(shapes))}: call predict on each by itself."
        )
    return trees.mapped(lambda *pieces: np.concatenate(pieces), *outputs)


def infer(
    model: Sequential, data: Data, loss: Loss | None, batch_size: int | None, **wants: Any
) -> tuple[Plan, Arrays]:
    """A plan, and its results for the rows that count, in new arrays."""
    if rounded := _rounded(model, data, loss):
        executor = executor_for(model, rounded.data, loss, **wants)
        return executor.plan, rounded.cut_back(executor.infer(rounded.data, batch_size))
    executor = executor_for(model, data, loss, **wants)
    plan = executor.plan
    if plan.rowwise or batch_size is not None or not _is_worth_splitting(model, plan, data):
        return plan, executor.infer(data, batch_size)
    # A layer that must see all the rows at once need not make its neighbours hold them all too.
    *runs, last = [[*run] for _, run in itertools.groupby(plan.fixed, _is_rowwise)] or [[]]
    if loss and not (loss.rowwise or runs):
        runs, last = [last], []
    added = []
    for run in runs:
        executor = _part(model, run, Task(data.input_shape, is_checked=False))
        found = executor.infer(dataclasses.replace(data, arrays=trees.named("x", data.x)))
        data = data.with_inputs(executor.plan.outputs_in(found))
        added += [found["losses"]] if "losses" in found else []
    task = Task(data.input_shape, data.output_shape, is_checked=False, **wants)
    executor = _part(model, [*last, *filter(None, [plan.head])], task, loss and loss.for_columns(data.columns))
    results = executor.infer(data)
    return executor.plan, results | {"losses": sum(added, results["losses"])} if loss else results


def _is_worth_splitting(model: Sequential, plan: Plan, data: Data) -> bool:
    if (
        len(data) < 16
        or data.filled
        or plan.objective
        or isinstance(plan.loss, Several)
        or any(each._pads for each in model.walk())
    ):
        return False  # which steps are padding would be lost between the parts
    with current.set(Recalling()):
        growth = values_per_row(model.layers, model.input_shape) / trees.size(model.input_shape)
    return len(data) * trees.size(data.input_shape) * growth > 8 * chunks.CHUNK_VALUES


def _is_rowwise(layer: Layer) -> bool:
    return all(each.rowwise for each in layer.walk())


def _part(model: Sequential, layers: list[Layer], task: Task, loss: Loss | None = None) -> Executor:
    part = Chain(layers)
    part.dtype = model.dtype
    return model._minidl.executors.new(part, task, loss)


def open_forward(model: Sequential, data: Data, ctx: Context) -> Tree:
    """The forward pass of a user's own loop."""
    ctx.forward_passes, ctx.real_steps = ctx.forward_passes + 1, None
    with single_threaded_blas, hints.checking_shape(model, data):
        return Chain.forward(model, data.for_layers(), ctx)


def open_backward(model: Sequential, grad: np.ndarray, ctx: Context) -> Tree:
    """The input's gradient. Frozen parameters gather none, and padded steps teach nothing."""
    if ctx.forward_passes > 1:
        raise ValueError(
            f"This context has been through {ctx.forward_passes} forward passes, and keeps only the last. "
            "Give each forward pass a context of its own: ctx = model.context()."
        )
    ctx.forward_passes = 0
    model._unsaturate(ctx)
    scales, outer = model.note_scales(), current.get()
    with single_threaded_blas, current.set(_OpenLoop(outer, scales)):
        return Chain.backward(model, grad if trees.is_tree(grad) else without_padding(grad, ctx.real_steps), ctx)


class _OpenLoop(Pass):
    """Those of a model's parameters that are not frozen add to the gradients that they have outside."""

    def __init__(self, outer: Any, scales: dict[Any, float]) -> None:
        super().__init__({each: outer.grad(each) for each, scale in scales.items() if scale})
        self.value, self.assign = outer.value, outer.assign  # type: ignore[method-assign]
