"""What a model computes for some rows: its layers in turn, arranged to be stable and quick."""

import functools
from typing import Any, NamedTuple

import numpy as np

from minidl.engine import rewrites
from minidl.engine.data import Arrays
from minidl.engine.filled import OnEntries
from minidl.layers import Context, Layer, Parameter
from minidl.layers.containers import Chain, forward_along
from minidl.layers.context import Carried, is_frozen
from minidl.layers.parts import find_parts
from minidl.layers.sizes import values_per_row
from minidl.losses import Loss, measuring
from minidl.losses.base import parameters_of
from minidl.losses.objective import AsTheyAre, Objective, Pursuit
from minidl.losses.probabilities import LogLoss
from minidl.losses.several import Several, members_of
from minidl.support import Shape, is_ours, overrides, trees
from minidl.support.trees import Tree


class Task(NamedTuple):
    """What is asked of a model."""

    input_shape: Tree
    #: That for which the targets were checked; or, for an objective, that of the targets, if there are any.
    output_shape: Tree = ()
    #: Whether the rows come with the first layer's mean already taken off.
    centred: bool = False
    #: If they come as the entries of sparse rows, about how many a row has.
    filled: int = 0
    training: bool = False
    #: Whether gradients are wanted for every parameter, frozen or not, with no update to follow.
    all_gradients: bool = False
    #: Whether the outputs are wanted as well as the losses.
    with_outputs: bool = True
    #: Whether each step leaves a copy of its gradients in each pack's `kept_gradients`.
    keeps_gradients: bool = False
    #: Whether the first layer's `check_input` has seen the rows.
    is_checked: bool = True
    #: In `advance`, a bound on the steps so far, and the names and shapes of the arrays that are carried.
    room: int | None = None
    carried: tuple[tuple[str, Shape], ...] = ()


class Plan:
    """A model, and perhaps a loss, ready to run on a batch or a chunk of one. Trees come and go as named arrays."""

    def __init__(self, model: Chain, task: Task, loss: Loss | None = None) -> None:
        self.task, own = task, [*parameters_of(loss).values()]
        self.state: list[Parameter] = [*dict.fromkeys([*model.state(), *own])]
        for parameter in self.state:
            parameter.conform(model.dtype or parameter.stored_grad.dtype)
            parameter.is_held = True
        #: What layers may change by themselves.
        self.statistics = [each for each in self.state if not each.trainable]
        #: The parameters whose gradients are wanted, with what multiplies their updates.
        self.learners: dict[Parameter, float] = {}
        if task.training or task.all_gradients:
            scales = model.scales()
            scales |= {each: 1.0 for each in own if each.trainable and each not in scales}
            self.learners = {each: scale for each, scale in scales.items() if scale or task.all_gradients}

        self.objective = loss if isinstance(loss, Objective) else None
        if self.objective:
            layers: list[Layer] = [Pursuit(self.objective, model)]
        else:
            layers = rewrites.rearranged(model, task.input_shape, task.centred)
        layers, self.head, self.loss = rewrites.join_head(layers, AsTheyAre() if self.objective else loss)
        if task.filled:
            layers[0] = OnEntries(next(model.in_turn()))  # type: ignore[arg-type]
        #: Each loss with its weight, by what follows the names of its arrays.
        self.losses = members_of(self.loss)
        first = next((i for i, layer in enumerate(layers) if self._may_learn(layer)), len(layers))
        #: The layers that need no backward pass, and the rest.
        self.fixed, self.learning = tuple(layers[:first]), tuple(layers[first:])
        self.first_layer = next(model.in_turn(), None) if task.is_checked and not self.objective else None
        #: The form of the outputs, once they have been seen.
        self.forms: dict[str, Tree] = {}

        losses = [loss for loss, _ in self.losses.values()]
        self.parts: list[Any] = [*filter(None, [self.objective]), *(p for top in layers for p in top.walk()), *losses]
        self.users_parts = [part for part in self.parts if is_users(part)]
        self.mixes_rows = task.training and _mixes_rows(model)
        #: A loss on probabilities checks their values, which a replay cannot.
        self.reads_values = any(map(_takes_probabilities, losses))
        self.obstacle = self._obstacle(losses)
        # Each of several losses is a mean over its own real steps, which only the whole batch can count.
        needs_whole = isinstance(loss, Several) and self.learners and any(part._pads for part in model.walk())
        needs_whole = needs_whole or self.mixes_rows or any(overrides(each, "__call__") for each in losses)
        self.rowwise = all(part.rowwise for part in self.parts) and not needs_whole

    def _obstacle(self, losses: list[Loss]) -> str | None:
        """Why the plan may not be recorded, if it may not."""
        for part in self.parts:
            if not part.traceable:
                return f"{type(part).__name__} does not say traceable = True"
        for loss in losses:
            if _takes_probabilities(loss) or overrides(loss, "__call__"):
                return f"{type(loss).__name__} looks at the values of a whole batch"
        return None

    def _may_learn(self, layer: Layer) -> bool:
        """A user's code may read any parameter. Whether it does is seen as it runs."""
        return bool(self.learners) and (any(map(is_users, layer.walk())) or bool(self.learners.keys() & layer.state()))

    @functools.cached_property
    def row_values(self) -> int:
        """Roughly how many values a row takes up on its way through."""
        if self.objective:
            model = (*self.fixed, *self.learning)[0].model  # type: ignore[attr-defined]
            return values_per_row(model.layers, model.input_shape)
        layers, shape = [*self.fixed, *self.learning], self.task.input_shape
        if self.task.filled:  # each entry takes a row of the weights, and then a multiple of that
            shape = (2 * self.task.filled * layers[0].output_shape(shape)[0],)
        return values_per_row(layers, shape)

    def forward(self, batch: Arrays, ctx: Context) -> Tree:
        """The outputs: logits, if the last activation was joined with the loss."""
        x = trees.gathered("x", self.task.input_shape, batch)
        if self.objective:
            has_targets = self.task.output_shape is not None
            x = (x, trees.gathered("targets", self.task.output_shape, batch)) if has_targets else (x,)
        if self.task.room:
            ctx._shared.carried = Carried(self.task.room, self.state_in(batch))
        ctx._shared.checked, ctx.needs_backward, ctx.needs_input_grad = (self.first_layer, x), False, False
        ctx.real_steps = batch.get("real")
        x = forward_along(self.fixed, x, ctx)
        ctx.needs_backward = True
        return forward_along(self.learning, x, ctx)

    def measure(self, outputs: Tree, batch: Arrays, ctx: Context) -> tuple[Arrays, Tree]:
        """Each row's losses and, if each row has its share of the batch's loss, the gradient of that."""
        shares = ctx.shares = batch.get("shares")  # for the losses that layers have added
        if not isinstance(self.loss, Several):
            results, grad = self._measure("", outputs, self.task.output_shape, shares, batch, ctx)
            if shares is not None and "counted" in results:
                ctx.shares = shares * results["counted"]
            return results, grad
        results, grads, total, shapes = {}, [], 0, trees.named("", self.task.output_shape)
        for key, output in trees.named("", outputs).items():
            if key not in self.losses:
                grads.append(np.zeros_like(output))
                continue
            factors = batch.get("factors" + key, 1) * self.losses[key][1]
            its_shares = None if shares is None else shares * factors
            found, grad = self._measure(key, output, shapes[key], its_shares, batch, ctx)
            if shares is not None and (counted := found.get("counted" + key)) is not None:
                gain = measuring.gain(shares * batch.get("factors" + key, 1), counted)
                grad, factors = grad * gain, factors * counted * gain
            results, total = results | found, total + found["losses" + key] * factors
            grads.append(grad)
        added = {"added": sum(ctx.losses[1:], ctx.losses[0])} if ctx.losses else {}
        return results | added | {"losses": total}, None if shares is None else trees.filled(outputs, grads)

    def _measure(self, key: str, outputs: Any, shape: Shape, shares: Any, batch: Arrays, ctx: Context) -> Any:
        loss, targets = self.losses[key][0], batch.get("targets" + key, outputs)
        if outputs.shape[1:] != shape and not self.objective:  # a user's layer has changed its mind
            targets = loss.check_targets(targets, outputs.shape[1:])
        real_steps = ctx.real_steps_of(outputs) if key else ctx.real_steps
        found = measuring.measure(loss, outputs, targets, shares, batch.get("weights" + key), real_steps)
        results = {"losses" + key: found.losses}
        if found.counted is not None:
            results["counted" + key] = found.counted
        if real_steps is not None and self.task.with_outputs:
            results["real_steps" + key] = real_steps
        return results, found.grad

    def results(self, outputs: Tree, results: Arrays, ctx: Context) -> Arrays:
        """All that is wanted of the pass, given what the losses found."""
        if ctx.losses:
            first, *others = [results["losses"], *ctx.losses] if results else ctx.losses
            results["losses"] = sum(others, first)
        if self.task.with_outputs:
            outputs = outputs if self.head is None else rewrites.activated(self.head, outputs, ctx)
            results |= trees.named("outputs", outputs)
            self.forms["outputs"] = trees.mapped(lambda _: (), outputs)
        for place, arrays in enumerate(ctx._shared.carried.after if ctx._shared.carried else ()):
            results |= {f"state {place} {name}": _by_rows(name, array, outputs) for name, array in arrays.items()}
        if ctx._shared.refused:
            results["refused"] = np.broadcast_to(sum(ctx._shared.refused), len(trees.first(outputs)))
        return results

    def outputs_in(self, results: Arrays) -> Tree:
        """The model's outputs."""
        return results["outputs"] if "outputs" in results else trees.gathered("outputs", self.forms["outputs"], results)

    def state_in(self, arrays: Arrays) -> list[Arrays]:
        """For each layer that has asked for its state, in that order, what it keeps."""
        kept: list[Arrays] = []
        for name, array in arrays.items():
            if name.startswith("state "):
                _, place, key = name.split(" ", 2)
                kept += [{} for _ in range(int(place) + 1 - len(kept))]
                kept[int(place)][key] = array
        return kept


def _by_rows(name: Any, array: Any, outputs: Tree) -> Any:
    if not isinstance(name, str) or getattr(array, "shape", ())[:1] != trees.first(outputs).shape[:1]:
        raise ValueError(f"ctx.state holds arrays with the rows first, under names, but {name!r} is {array!r:.60}.")
    return array


def is_users(part: object) -> bool:
    """Whether a user's code may run in this layer or loss."""
    is_replaced = overrides(part, "forward", "backward", "rows", "at_each_position")
    return is_replaced or not is_ours(type(part)) or type(part) is Pursuit


def layers_of(loss: Loss | None) -> list[Layer]:
    """Those of the other models that an objective holds, at any depth."""
    held = find_parts(loss, (Layer,)) if isinstance(loss, Objective) else ()
    return [layer for _, model in held for layer in model.walk()]


def _takes_probabilities(loss: Loss) -> bool:
    return isinstance(loss, LogLoss) and not loss.from_logits


def _mixes_rows(layer: Layer, container_is_frozen: bool = False) -> bool:
    frozen = is_frozen(layer, container_is_frozen)
    inner = (part for _, part in layer.parts() if isinstance(part, Layer))
    return (layer.uses_batch_statistics and not frozen) or any(_mixes_rows(part, frozen) for part in inner)
