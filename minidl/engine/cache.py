"""A model's executors, each kept for as long as nothing that it depends on is assigned."""

import functools
import itertools
from typing import Any

from minidl.engine import backend
from minidl.engine.eager import Eager
from minidl.engine.fingerprints import Fingerprint, contents
from minidl.engine.plan import Plan, Task
from minidl.engine.step import Executor
from minidl.layers.containers import Chain
from minidl.losses import Loss
from minidl.optimizers import Optimizer
from minidl.support import Shape, notify

MOST_KEPT = 256  # each length of sequence has its own


class Executors:
    """The cache of one model. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], tuple[tuple[Any, ...], Fingerprint, Executor]] = {}
        self.said: set[str] = set()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executors, ()

    def get(self, model: Chain, task: Task, loss: Loss | None, columns: list[str] | None) -> Executor:
        """The executor for this task, with a loss on targets that have these columns."""
        compiled = backend.compiled(model.dtype)
        key, weights = (task, loss is None, compiled), loss and contents(getattr(loss, "class_weight", None))
        own = model.layers, model.lr_scale, loss, columns, weights
        kept = self.kept.get(key)
        if kept and kept[0] == own and kept[1].matches():
            return kept[2]
        if kept and kept[0] == own:  # the others are likely stale too, and hold on to old arrays
            self.kept = {key: each for key, each in list(self.kept.items()) if each[1].matches()}
        learners = {parameter: scale for parameter, scale in model.scales().items() if scale and task.training}
        plan = Plan(model, task, loss and loss.for_columns(columns), learners)
        # Other layers may change in ways that a fingerprint cannot see.
        if not all(layer.traceable for layer in model.walk()):
            return self.new(plan, compiled)
        layers = itertools.islice(model.walk(), model.applies_in_turn, None)  # a plain model's own do not matter
        fingerprint = Fingerprint([*layers, *model.state(), *filter(None, [loss])])
        executor = self.new(plan, compiled, fingerprint)
        if len(self.kept) >= MOST_KEPT:
            self.kept = {}
        self.kept[key] = own, fingerprint, executor
        return executor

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
        met = (executor.obstacle for _, fingerprint, executor in list(self.kept.values()) if fingerprint.matches())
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
