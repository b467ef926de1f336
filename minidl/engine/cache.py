"""A model's executors, each kept for as long as nothing that it depends on is assigned."""

import itertools
from typing import Any

from minidl.engine import backend
from minidl.engine.eager import Eager
from minidl.engine.fingerprints import Fingerprint
from minidl.engine.plan import Plan, Task
from minidl.engine.step import Executor
from minidl.layers.containers import Chain
from minidl.losses import Loss

MOST_KEPT = 256  # each length of sequence has its own


def executor_for(plan: Plan, compiled: bool) -> Executor:
    """The quickest executor that can run this plan."""
    if not (compiled and plan.traceable) or plan.reads_values:
        return Eager(plan)
    from minidl.engine.replayed import Replayed  # which needs numba

    return Replayed(plan)


class Executors:
    """The cache of one model. A copy or a pickle of it starts empty."""

    def __init__(self) -> None:
        self.kept: dict[tuple[Any, ...], tuple[tuple[Any, ...], Fingerprint, Executor]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Executors, ()

    def get(self, model: Chain, task: Task, loss: Loss | None, columns: list[str] | None) -> Executor:
        """The executor for this task, with a loss on targets that have these columns."""
        compiled = backend.compiled(model.dtype)
        key, own = (task, loss is None, compiled), (model.layers, model.lr_scale, loss, columns)
        kept = self.kept.get(key)
        if kept and kept[0] == own and kept[1].matches():
            return kept[2]
        if kept and kept[0] == own:  # the others are likely stale too, and hold on to old arrays
            self.kept = {key: each for key, each in list(self.kept.items()) if each[1].matches()}
        learners = {parameter: scale for parameter, scale in model.scales().items() if scale and task.training}
        executor = executor_for(Plan(model, task, loss and loss.for_columns(columns), learners), compiled)
        # Other layers may change in ways that a fingerprint cannot see, such as a list that grows.
        if all(layer.traceable for layer in model.walk()):
            watched = [*itertools.islice(model.walk(), 1, None), *model.state(), *filter(None, [loss])]
            if len(self.kept) >= MOST_KEPT:
                self.kept = {}
            self.kept[key] = own, Fingerprint(watched), executor
        return executor
