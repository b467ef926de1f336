"""A model's executors and its output shapes, each kept for as long as nothing that it depends on changes."""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from minidl.engine import backend
from minidl.engine.eager import Eager
from minidl.engine.plan import Plan, Task, is_users, layers_of
from minidl.engine.rounding import Rounding
from minidl.layers import Layer, Parameter
from minidl.layers.containers import Chain
from minidl.layers.deriving import has_promised
from minidl.layers.parts import find_parts
from minidl.layers.scopes import Recalling, current
from minidl.losses import Loss, QuadraticCost
from minidl.losses.base import parameters_of
from minidl.losses.several import Several, members_of
from minidl.optimizers import Optimizer
from minidl.support import Shape, notify, overrides, trees
from minidl.support.configurable import assignments
from minidl.support.snapshots import is_same

if TYPE_CHECKING:
    from minidl.engine.replayed import Replayed

type Executor = Eager | Replayed
MOST_KEPT = 256  # each length of sequence has its own


class _Watch:
    """Tells whether a model's layers, and perhaps a loss, are still as they were.

    Built-in mathematics is known by its settings. A user's may keep anything and change it at will, so of such a part
    only the promises and the parts inside are watched. A recording of it is checked by asking it again.
    """

    def __init__(self, model: Chain, loss: Loss | None = None, in_use: Iterable[Any] = ()) -> None:
        layers, self.loss = [*model.walk(), *layers_of(loss)], loss
        in_use = {*map(id, in_use)}  # a loss that is not has been copied, with all its attributes
        self.books = [layer._minidl for layer in layers]
        self.chains: list[Chain] = []
        self.users: list[Any] = []
        settled: list[Any] = [*model.state(), *parameters_of(loss).values()]
        settled += dict.fromkeys(parameter for layer in layers_of(loss) for parameter in layer.state())
        for part in [
            *layers,
            *filter(None, [loss]),
            *(each for each, _ in members_of(loss).values() if each is not loss),
        ]:
            if isinstance(part, Chain) and part.applies_in_turn:
                self.chains.append(part)  # a model's history and so on do not matter
            elif _computes_itself(part) and (isinstance(part, Layer) or id(part) in in_use):
                self.users.append(part)
            else:
                settled.append(part)
        self.settings = [vars(part).values() for part in settled]
        #: The lists and dicts among those, which may be changed in place.
        self.contents = [each for each in itertools.chain(*self.settings) if type(each) in (list, dict)]
        self.last_assignment, self.assigned, self.held = assignments.last, self._assigned(), self._held()
        self.is_built_in = not any(map(is_users, layers))
        self.has_promised = all(map(has_promised, layers))
        self.checks_values = model.takes_indices or any(overrides(layer, "check_input") for layer in layers)
        self.shapes: dict[Any, Shape] = {}
        self.is_causal = False
        self.rounding: Rounding | None = None

    def _assigned(self) -> list[Any]:
        values = [*itertools.chain(*self.settings), *[books.is_thawed for books in self.books]]
        for chain in self.chains:
            values += chain.lr_scale, *chain.layers
        return values

    def _held(self) -> list[Any]:
        values: list[Any] = []
        for container in self.contents:
            values += itertools.chain(*container.items()) if type(container) is dict else container
        for part in self.users:
            values += part.rowwise, part.traceable, getattr(part, "lr_scale", None)
            values += [inner for _, inner in find_parts(part, (Parameter, Layer))]
        return values

    def holds(self) -> bool:
        """A layer that is frozen and thawed in turn comes back to equal numbers, and so to its recordings."""
        if (last := assignments.last) is not self.last_assignment:
            if not _all_same(self._assigned(), self.assigned):
                return False
            self.last_assignment = last
        return not (self.contents or self.users) or _all_same(self._held(), self.held)


def _all_same(now: list[Any], then: list[Any]) -> bool:
    if len(now) != len(then):
        return False
    return all(map(operator.is_, now, then, strict=True)) or all(map(is_same, now, then, strict=True))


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
        has_trees = trees.is_tree(task.input_shape) or trees.is_tree(task.output_shape)
        if kept := self.kept.get(key := (repr(task) if has_trees else task, loss is None, compiled)):
            watch, kept_for, executor = kept
            if watch.loss is loss and kept_for == columns and watch.holds():
                return executor
            if not watch.holds():  # the others are likely stale too, and hold on to old arrays
                self.kept = {key: each for key, each in list(self.kept.items()) if each[0].holds()}
                self.layers = None
        executor = self.new(model, task, loss and loss.for_columns(columns))
        if len(self.kept) >= MOST_KEPT:
            self.kept = {}
        self.kept[key] = _Watch(model, loss, executor.plan.parts), columns, executor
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

    def rounding(self, model: Chain) -> Rounding:
        """What lets the model's recordings serve many lengths."""
        watch = self.watch(model)
        watch.rounding = watch.rounding or Rounding(model)
        return watch.rounding

    def output_shape(self, model: Chain, input_shape: Shape) -> Shape:
        """The model's `output_shape`. For a user's layer it takes the shape that the layer last gave."""
        watch, key = self.watch(model), trees.as_key(input_shape)
        if key not in watch.shapes or not watch.is_built_in:
            with current.set(Recalling()):
                watch.shapes[key] = model.output_shape(input_shape)
        return watch.shapes[key]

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
        if not obstacle:
            anything = trees.mapped(lambda _: QuadraticCost(), task.output_shape)
            trial = self.new(model, task, Several(anything) if trees.is_tree(anything) else anything)
            obstacle = None if isinstance(trial, Eager) else trial.trial_obstacle()
        if not obstacle and optimizer and not optimizer.traceable:
            return f"compiled, but for the update: {type(optimizer).__name__} does not say traceable = True"
        return f"not compiled: {obstacle}" if obstacle else "compiled"


def _say_once(said: set[str], cause: str) -> None:
    if cause not in said:
        said.add(cause)
        notify(f"running on NumPy, because {cause}")
