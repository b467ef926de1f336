"""Following padded steps through a model, to refuse any layer that would let them change a result."""

from minidl.layers.base import Layer
from minidl.layers.containers import Container
from minidl.layers.context import is_frozen
from minidl.layers.embedding import Embedding
from minidl.layers.shapes import Rearranging
from minidl.layers.steps import AlongSteps
from minidl.support import is_ours


def ends_padded(layer: Layer, padded: bool = False, frozen: bool = False) -> bool:
    """Whether the output has padded steps, given whether the input has. Refuses a layer that would read them."""
    frozen = is_frozen(layer, frozen)
    if padded and (not layer.stepwise or (layer.uses_batch_statistics and not frozen)):
        raise _would_read_padding(layer)
    if isinstance(layer, Embedding):
        return padded or layer.padding is not None
    if not isinstance(layer, Container):
        return (padded and getattr(layer, "return_sequences", True)) or layer._minidl.gives_padding
    ends = []
    for path in layer.paths():
        ends.append(padded)
        for inner in path:
            ends[-1] = ends_padded(inner, ends[-1], frozen)
    if any(ends) and not layer.stepwise:
        raise _would_read_padding(layer)
    for path, is_padded in zip(layer.paths(), ends, strict=True):
        if (
            any(ends) and not is_padded and getattr(layer, "merge", None)
        ):  # its steps are joined to padded ones, but it was never told which
            for inner in (each for outer in path for each in outer.walk()):
                if isinstance(inner, AlongSteps):
                    raise ValueError(
                        f"{inner!r} would read padded steps, in a branch that does not know which they are. "
                        "Put it after the branches have joined."
                    )
                if not isinstance(inner, Container | Rearranging):
                    ends_padded(inner, True, frozen)
    return any(ends)


def _would_read_padding(layer: Layer) -> ValueError:
    fix = (
        "Use LayerNorm() to normalise, or first reduce the sequence with GlobalAvgPool1D() or a recurrent layer."
        if is_ours(type(layer))
        else "If it treats each step by itself, or leaves out those where ctx.real_steps is 0, set stepwise = True."
    )
    return ValueError(
        f"{type(layer).__name__} would let the steps that an Embedding calls padding change the results. {fix} "
        "Or leave out padding=, and that index is a token like any other."
    )
