"""Where a model's attention heads look."""

import inspect
import math
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from minidl.layers import Context, Layer
from minidl.layers.attention import Attention, CrossAttention, SelfAttention
from minidl.layers.deriving import current_probe
from minidl.plot.panels import AS_TEXT, Place, class_names, tiles
from minidl.sequential import Sequential
from minidl.support import trees
from minidl.support.arguments import instance, whole

MOST_LABELS = 32


def attention(
    model: Sequential,
    x: Any,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
    *,
    layer: Layer | None = None,
    count: int = 16,
    ax: Place = None,
) -> Figure:
    """A map for each attention head: how much each step, down the side, looks at each step along the bottom.

    Darker is more, each map on its own scale. Padded steps are left out.

    Args:
        model: A model that is built, with `SelfAttention` or `CrossAttention` at any depth.
        x: Inputs as `predict` takes them. The first row is drawn.
        queries: A label for each step that looks, padding aside, such as a list of words or a string of characters.
        keys: The same for the steps that are looked at. In self-attention they are the `queries` by default.
        layer: Draw only the heads in this part of the model.
        count: The most heads to show.
        ax: An `Axes` to divide among them, or one for each.

    Examples:
        >>> from minidl import Embedding, SelfAttention, Sequential, plot
        >>> model = Sequential([Embedding(10, 8), SelfAttention(2, causal=True)], input_shape=(3,))
        >>> plot.attention(model, [[4, 1, 7]], ["the", "cat", "sat"]).savefig("attention.png")
    """
    if instance("model", model, Sequential).input_shape is None:
        raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
    within = model if layer is None else instance("layer", layer, Layer)
    calls = _watch(model, x, {*within.walk()})
    if not (heads := [(each, head, weights[head]) for each, weights in calls for head in range(len(weights))]):
        raise ValueError(f"There is nothing to draw: the model ran no SelfAttention or CrossAttention in {within!r}.")
    shown, paths = heads[: whole("count", count)], {id(part): path for path, part in model.named_parts()}
    down, across = (None if labels is None else class_names([*labels], 0) for labels in (queries, keys))
    labels = [(down, across or (None if isinstance(each, CrossAttention) else down)) for each, _, _ in shown]
    for (each, _, weights), both in zip(shown, labels, strict=True):
        if not weights.size:
            raise ValueError("There is nothing to draw: the first row of x is all padding.")
        for kind, given, steps in zip(("queries", "keys"), both, weights.shape, strict=True):
            if given is not None and len(given) != steps:
                raise ValueError(
                    f"{paths[id(each)]} has {steps} {kind}, padding aside, but there are {len(given)} labels for them. "
                    "If the layers read different sequences, choose one with layer=."
                )

    some = f"{len(shown)} of " if len(shown) < len(heads) else ""
    figure, panels = tiles(ax, len(shown), 4, f"Attention of {some}the {len(heads):,} heads", size=(3, 3), filled=0.7)
    for (each, head, weights), both, axes in zip(shown, labels, panels, strict=False):
        axes.imshow(weights, cmap="Blues", vmin=0, aspect="auto", interpolation="nearest")
        axes.set_title(f"{paths[id(each)]}, head {head}", fontsize="small", **AS_TEXT)
        for axis, given, steps in zip((axes.yaxis, axes.xaxis), both, weights.shape, strict=True):
            places = range(0, steps, math.ceil(steps / (MOST_LABELS if given else 8)))
            texts = [given[place] if given else str(place) for place in places]
            is_upright = axis is axes.yaxis or not given or max(map(len, texts)) < 3
            axis.set_ticks(places, texts, fontsize="small", rotation=0 if is_upright else 90, **AS_TEXT)
    return figure


def _watch(model: Sequential, x: Any, layers: set[Layer]) -> list[tuple[Attention, np.ndarray]]:
    """Each call of attention among these layers in a pass on NumPy, with its weights, `(heads, queries, keys)`."""
    passes, calls = {inspect.unwrap(kind.forward).__code__ for kind in (SelfAttention, CrossAttention)}, []

    # Python reports this thread's calls, so the model is not touched and other threads may go on using it.
    def listen(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code in passes and not current_probe():  # not a run on zeros, to find a shape
            layer, given, ctx = (frame.f_locals[name] for name in ("self", "x", "ctx"))
            calls.append((layer, trees.mapped(np.copy, given), ctx.fresh(layer)))

    profiler = sys.getprofile()
    sys.setprofile(listen)
    try:
        model.activations(x)
    finally:
        sys.setprofile(profiler)
    return [(layer, _of_real_steps(layer, given, ctx)) for layer, given, ctx in calls if layer in layers]


def _of_real_steps(layer: Attention, x: Any, ctx: Context) -> np.ndarray:
    looking = slice(None) if ctx.real_steps is None else ctx.real_steps[0, :, 0] > 0
    seen = looking
    if isinstance(layer, CrossAttention):
        seen = x[2][0] > 0.5 if len(x) == 3 else slice(None)
    return layer.attention_weights(x, ctx)[0][:, looking][:, :, seen]
