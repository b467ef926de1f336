"""A model's executors and its output shapes, each kept for as long as nothing that it depends on changes."""

import functools
from typing import Any

from minidl.engine import backend
from minidl.engine.eager import Eager
from minidl.engine.fingerprints import Fingerprint
from minidl.engine.plan import Plan, Task
from minidl.engine.step import Executor
from minidl.layers.containers import Chain
from minidl.losses import Loss
from minidl.optimizers import Optimizer
from minidl.support import Shape, is_ours, notify

MOST_KEPT = 256  # each length of sequence has its own


class _Watch:
    """Tells whether a model's layers, and perhaps a loss, are still as they were.

    Layers that are not `traceable` may keep anything, and change it at will. So in a model that `is_opaque`, what
    they hold is searched only for parameters and layers.
    """

    def __init__(self, model: Chain, is_opaque: bool, loss: Loss | None = None) -> None:
        self.own = model.layers, model.lr_scale, loss
        layers = [*model.walk()][model.applies_in_turn :]  # a plain model's other attributes do not matter
        deep, shallow = ([], layers) if is_opaque else (layers, [])
        self.fingerprint = Fingerprint([*deep, *filter(None, [loss])], shallow=[*shallow, *model.state()])
        self.is_opaque = is_opaque
        self.parts = [(layer, [*layer.parts()]) for layer in shallow if not is_ours(type(layer))]

    def matches(self, model: Chain, loss: Loss | None = None) -> bool:
        is_same = self.own == (model.layers, model.lr_scale, loss) and self.fingerprint.matches()
        return is_same and (not self.parts or all([*layer.parts()] == then for layer, then in self.parts))


class Executors:
    """The cache of one model. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], tuple[_Watch, list[str] | None, Executor]] = {}
        self.shapes: tuple[_Watch | None, dict[Shape, Shape]] = None, {}
        self.said: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executors, ()

    def get(self, model: Chain, task: Task, loss: Loss | None, columns: list[str] | None) -> Executor:
        """The executor for this task, with a loss on targets that have these columns."""
        compiled = backend.compiled(model.dtype)
        if kept := self.kept.get(key := (task, loss is None, compiled)):
            watch, kept_for, executor = kept
            if kept_for == columns and watch.matches(model, loss):
                return Eager(executor.plan) if watch.is_opaque else executor  # whose lanes hold copies of layers
            if not watch.fingerprint.matches():  # the others are likely stale too, and hold on to old arrays
                self.kept = {key: each for key, each in list(self.kept.items()) if each[0].fingerprint.matches()}
                self.shapes = None, {}
        learners = {parameter: scale for parameter, scale in model.scales().items() if scale and task.training}
        plan = Plan(model, task, loss and loss.for_columns(columns), learners)
        watch = _Watch(model, not all(part.traceable for part in plan.parts), loss)
        executor = self.new(plan, compiled, watch.fingerprint)
        if len(self.kept) >= MOST_KEPT:
            self.kept = {}
        self.kept[key] = watch, columns, executor
        return executor

    def output_shape(self, model: Chain, input_shape: Shape) -> Shape:
        """The model's `output_shape`, which is worked out afresh only if it may have changed."""
        watch, known = self.shapes
        if watch is None or not watch.matches(model) or len(known) >= MOST_KEPT:
            watch, known = self.shapes = _Watch(model, not all(layer.traceable for layer in model.walk())), {}
        if watch.is_opaque or input_shape not in known:
            known[input_shape] = model.output_shape(input_shape)
        return known[input_shape]

    def new(self, plan: Plan, compiled: bool, fingerprint: Fingerprint | None = None) -> Executor:
        """The quickest executor that can run this plan."""
        if not compiled or plan.obstacle:
            return Eager(plan)
        from minidl.engine.replayed import Replayed  # which needs numba

        return Replayed(plan, functools.partial(_say_once, self.said), fingerprint or Fingerprint([]))

    def report(self, model: Chain, input_shape: Shape, loss: Loss | None, optimizer: Optimizer | None) -> str:
        """Whether the model is compiled and, if not, why."""
        try:
            plan = Plan(model, Task(input_shape, training=True), loss, model.scales())
        except ValueError as error:  # the loss does not suit the last layer
            return f"not compiled: {error}"
        met = (executor.obstacle for watch, _, executor in list(self.kept.values()) if watch.fingerprint.matches())
        obstacle = plan.obstacle or next(filter(None, met), None)
        if not obstacle and not backend.compiled(model.dtype):
            obstacle = "the back end is NumPy" if model.dtype == "float32" else "the kernels are float32 only"
        if not obstacle:
            from minidl.engine.replayed import trial_obstacle

            obstacle = trial_obstacle(plan)
        if not obstacle and optimizer and not optimizer.traceable:
            return f"compiled, but for the update: {type(optimizer).__name__} does not say traceable = True"
        return f"not compiled: {obstacle}" if obstacle else "compiled"


def _say_once(said: set[str], cause: str) -> None:
    if cause not in said:
        said.add(cause)
        notify(f"running on NumPy, because {cause}")
