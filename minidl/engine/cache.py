"""A model's executors and its output shapes, each kept for as long as nothing that it depends on changes."""

import functools
from typing import TYPE_CHECKING, Any

from minidl.engine import backend
from minidl.engine.eager import Eager
from minidl.engine.plan import Plan, Task, is_users
from minidl.layers import Layer, Parameter
from minidl.layers.containers import Chain
from minidl.layers.deriving import has_promised
from minidl.layers.parts import find_parts
from minidl.layers.scopes import Recalling, current
from minidl.losses import Loss, QuadraticCost
from minidl.losses.base import parameters_of
from minidl.optimizers import Optimizer
from minidl.support import Shape, Snapshot, notify, overrides

if TYPE_CHECKING:
    from minidl.engine.replayed import Replayed

type Executor = Eager | Replayed
MOST_KEPT = 256  # each length of sequence has its own


class _Watch:
    """Tells whether a model's layers, and perhaps a loss, are still as they were.

    Built-in mathematics is known by its settings. A user's may keep anything and change it at will, so of such a part
    only the promises and the parts inside are watched. A recording of it is checked by asking it again.
    """

    def __init__(self, model: Chain, loss: Loss | None = None, loss_is_copied: bool = False) -> None:
        layers, self.loss = [*model.walk()], loss
        self.chains = [layer for layer in layers if isinstance(layer, Chain) and layer.applies_in_turn]
        others = [layer for layer in layers if not any(layer is chain for chain in self.chains)]
        self.users = [part for part in [*others, loss] if part is not None and _computes_itself(part)]
        settled: list[Any] = [part for part in others if not _computes_itself(part)]
        if loss and (loss_is_copied or not _computes_itself(loss)):
            settled.append(loss)
        self.settings = Snapshot([*settled, *model.state(), *parameters_of(loss).values()], is_thorough=False)
        self.books = [layer._minidl for layer in layers]
        self.alive, self.outline = layers, self._outline()  # so that no id is used again
        self.is_built_in = not any(map(is_users, layers))
        self.has_promised = all(map(has_promised, layers))
        self.shapes: dict[Shape, Shape] = {}

    def _outline(self) -> list[Any]:
        outline: list[Any] = [books.is_thawed for books in self.books]
        for chain in self.chains:
            outline += chain.lr_scale, *map(id, chain.layers)
        for part in self.users:
            outline += part.rowwise, part.traceable, getattr(part, "lr_scale", None)
            outline += [id(inner) for _, inner in find_parts(part, (Parameter, Layer))]
        return outline

    def holds(self) -> bool:
        return self.settings.holds() and self._outline() == self.outline


def _computes_itself(part: object) -> bool:
    return overrides(part, "forward", "backward", "rows", "at_each_position") or (
        isinstance(part, Loss) and overrides(part, "__call__")
    )


class Executors:
    """The cache of one model. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], tuple[_Watch, list[str] | None, Executor]] = {}
        self.layers: _Watch | None = None
        self.said: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executors, ()

    def get(self, model: Chain, task: Task, loss: Loss | None, columns: list[str] | None) -> Executor:
        """The executor for this task, with a loss on targets that have these columns."""
        compiled = backend.compiled(model.dtype)
        if kept := self.kept.get(key := (task, loss is None, compiled)):
            watch, kept_for, executor = kept
            if watch.loss is loss and kept_for == columns and watch.holds():
                return executor
            if not watch.holds():  # the others are likely stale too, and hold on to old arrays
                self.kept = {key: each for key, each in list(self.kept.items()) if each[0].holds()}
                self.layers = None
        executor = self.new(model, task, loss and loss.for_columns(columns))
        if len(self.kept) >= MOST_KEPT:
            self.kept = {}
        self.kept[key] = _Watch(model, loss, executor.plan.loss is not loss), columns, executor
        return executor

    def new(self, model: Chain, task: Task, loss: Loss | None) -> Executor:
        """The quickest executor for this task."""
        with current.set(Recalling()):
            plan = Plan(model, task, loss)
            if plan.obstacle or not backend.compiled(model.dtype):
                return Eager(plan)
            from minidl.engine.replayed import Replayed  # which needs numba

            return Replayed(plan, functools.partial(_say_once, self.said))

    def watch(self, model: Chain) -> _Watch:
        """What is known of the model's layers as they are now."""
        watch = self.layers
        if watch is None or not watch.holds() or len(watch.shapes) >= MOST_KEPT:
            watch = self.layers = _Watch(model)
        return watch

    def output_shape(self, model: Chain, input_shape: Shape) -> Shape:
        """The model's `output_shape`. For a user's layer it takes the shape that the layer last gave."""
        watch = self.watch(model)
        if input_shape not in watch.shapes or not watch.is_built_in:
            with current.set(Recalling()):
                watch.shapes[input_shape] = model.output_shape(input_shape)
        return watch.shapes[input_shape]

    def report(self, model: Chain, input_shape: Shape, loss: Loss | None, optimizer: Optimizer | None) -> str:
        """Whether the model is compiled and, if not, why."""
        task = Task(input_shape, self.output_shape(model, input_shape), training=True)
        try:
            obstacle = Plan(model, task, loss).obstacle
        except ValueError as error:  # the loss does not suit the last layer
            return f"not compiled: {error}"
        met = [executor.obstacle for watch, _, executor in list(self.kept.values()) if watch.holds()]
        obstacle = obstacle or next(filter(None, met), None)
        if not obstacle and not backend.compiled(model.dtype):
            obstacle = "the back end is NumPy" if model.dtype == "float32" else "the kernels are float32 only"
        if not obstacle and not isinstance(trial := self.new(model, task, QuadraticCost()), Eager):
            obstacle = trial.trial_obstacle()
        if not obstacle and optimizer and not optimizer.traceable:
            return f"compiled, but for the update: {type(optimizer).__name__} does not say traceable = True"
        return f"not compiled: {obstacle}" if obstacle else "compiled"


def _say_once(said: set[str], cause: str) -> None:
    if cause not in said:
        said.add(cause)
        notify(f"running on NumPy, because {cause}")
