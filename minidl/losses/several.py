"""A loss for each of a model's outputs."""

from typing import Any, Self

import numpy as np

from minidl.losses.base import Loss
from minidl.support import instance, real, trees


class Several(Loss):
    """The weighted sum of a tuple or a dict of losses. A model makes one of its `loss=` and `loss_weights=`.

    Args:
        losses: In the outputs' form. An output whose loss is None takes no targets.
        weights: In the same form. One that is left out is 1.
    """

    rowwise = traceable = True

    def __init__(self, losses: Any, weights: Any = None) -> None:
        losses = tuple(losses) if isinstance(losses, list) else losses
        self.losses = trees.mapped(lambda loss: loss if loss is None else instance("Each loss", loss, Loss), losses)
        if not trees.is_tree(losses) or not any(trees.leaves(losses)):
            raise ValueError(f"loss_weights is for a tuple or a dict of losses, but the loss is {losses!r}.")
        self.weights = _with_ones(self.losses, {} if weights is None else weights, "loss_weights")

    def members(self) -> dict[str, tuple[Loss, float]]:
        """Each loss with its weight, by what follows the name of its arrays, such as `['price']`."""
        weights = trees.named("", self.weights)
        return {key: (loss, weights[key]) for key, loss in trees.named("", self.losses).items() if loss is not None}

    def labels(self) -> dict[str, str]:
        """By the same keys, what comes before the names of its figures, such as `price`."""
        paths = zip(trees.named("", self.losses), trees.by_path(self.losses), strict=True)
        return {key: "output_" * isinstance(path[0], int) + "_".join(map(str, path)) for key, path in paths}

    def for_columns(self, columns: list[str] | None) -> Self:
        return self.but(losses=trees.mapped(lambda loss: loss and loss.for_columns(None), self.losses))

    def __call__(self, outputs: Any, targets: Any, sample_weight: Any = None) -> tuple[float, Any]:
        outputs = trees.in_form_of(self.losses, "outputs", outputs, "the loss is")
        targets, members, total, grads = trees.named("", targets), self.members(), 0.0, []
        for key, output in trees.named("", outputs).items():
            value, grad = members[key][0](output, targets[key], sample_weight) if key in members else (0, 0 * output)
            weight = members[key][1] if key in members else 0
            total += weight * value
            grads.append(np.multiply(grad, weight))
        return total, trees.filled(outputs, grads)


def _with_ones(losses: Any, weights: Any, name: str) -> Any:
    if not trees.is_tree(losses):
        return 1.0 if weights == {} else real(name, weights)
    if not isinstance(weights, dict | list | tuple):
        raise ValueError(f"{name} must have the form of the losses, but it is {weights!r}.")
    given, members = dict(trees.members_of(weights)), dict(trees.members_of(losses))
    if unknown := [key for key in given if key not in members]:
        raise ValueError(f"{name} has {unknown[0]!r}, but there are losses only for {[*members]}.")
    found = {key: _with_ones(loss, given.get(key, {}), f"{name}[{key!r}]") for key, loss in members.items()}
    return trees.like(losses, found)


def members_of(loss: Loss | None) -> dict[str, tuple[Loss, float]]:
    """As `Several.members`, for any loss."""
    return loss.members() if isinstance(loss, Several) else {} if loss is None else {"": (loss, 1.0)}


def as_loss(loss: Any, weights: Any = None) -> Loss:
    """What a user passed as `loss=` and `loss_weights=`."""
    if isinstance(loss, Several) and weights is not None:
        return Several(loss.losses, weights)
    if isinstance(loss, dict | tuple | list) or weights is not None:
        return Several(loss, weights)
    return instance("loss", loss, Loss)
