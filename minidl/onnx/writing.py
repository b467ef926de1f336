"""Writing a model into a graph, by running each layer's own `forward` on the graph's values, or else its converter."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import layers
from minidl.autodiff.composites import COMPOSITES
from minidl.layers.containers import Chain, Container, only_moves_values
from minidl.layers.context import Context
from minidl.layers.scopes import Scope, current
from minidl.onnx import arithmetic, moves
from minidl.onnx.converters import CONVERTERS, Altered
from minidl.onnx.graph import Graph, Node, active
from minidl.onnx.values import Value
from minidl.sequential import Sequential
from minidl.support import Snapshot, is_ours, notices, overrides, trees
from minidl.support.trees import Tree

RULES = COMPOSITES | arithmetic.RULES | moves.RULES
#: Batch sizes: those to read `len(x)` with, the second in case the model has a multiple of the first, and to check.
PRIMES, CHECKED_ROWS = (211, 223), (1, 2, 32, 1024)
NOT_TRACEABLE = "it is not traceable. If it has no side effects and draws only from ctx, set traceable = True"
#: By the name of each input, its row shape and the names of its free axes.
type Inputs = dict[str, tuple[Any, dict[int, str]]]


class Writing(Scope):
    """One run of a model on a graph's values. Layers in `wide` compute in float64."""

    has_begun = has_values = False

    def __init__(self, model: Sequential, wide: list[layers.Layer], rows: int, first: Graph | None = None) -> None:
        self.model, self.wide, self.graph = model, wide, Graph(RULES, rows, first)
        self.paths = {id(part): path for path, part in reversed([("model", model), *model.named_parts("model.")])}

    def value(self, parameter: Any) -> Value:
        return self.graph.value(parameter)

    def assign(self, parameter: Any, value: Any) -> None:
        self.graph.refuse("it assigns to a parameter when it predicts, and an ONNX file keeps nothing")

    def learns(self, parameter: Any) -> bool:
        return False

    def write(self, inputs: Inputs, dtype: type) -> Tree:
        """The model's outputs."""
        graph, before = self.graph, Snapshot(self.model.walk())
        ctx = Context(rng=0, uniform=lambda _: self._refuse_draws())
        ctx.needs_backward, self.unused_rng = False, ctx.rng.bit_generator.state
        try:
            with current.set(self), active.set(graph):
                x = [graph.input(name, shape, free, dtype) for name, (shape, free) in inputs.items()]
                y = self._forward(self.model, trees.filled(self.model.input_shape, x), ctx.fresh(self.model))
            if changed := before.changed():
                graph.refuse(f"{changed} changes when it predicts, and an ONNX file keeps nothing")
        finally:
            before.restore()
        if graph.refusal:
            raise graph.refusal
        return y

    def run(self, layer: Any, layer_pass: Callable[..., Any], x: Tree, ctx: Context) -> Tree:
        graph, shapes, refused = self.graph, dict(layer._minidl.shapes), ctx._shared.refused
        outer = graph.place, graph.float
        if id(layer) in self.paths:
            graph.place = f"{type(layer).__name__} ({self.paths[id(layer)]})"
        graph.float = np.dtype(np.float64 if any(layer is each for each in self.wide) else np.float32)
        try:
            if not layer.traceable:
                graph.refuse(NOT_TRACEABLE if id(layer) in self.paths else f"it calls {layer!r}, and {NOT_TRACEABLE}")
            is_passed_on = isinstance(layer, Container) or only_moves_values(layer)
            x = trees.mapped(lambda each: self._as_value(each, is_passed_on), x)
            y = trees.mapped(graph.value, self._form_of(layer, layer_pass)(layer, x, ctx))
            trees.mapped(Value.current_name, y)
            if ctx.rng.bit_generator.state != self.unused_rng:
                self._refuse_draws()
            while refused:  # what predict refuses must fail here too, and Gather does past the end
                zero = graph.op("Gather", np.zeros(1), graph.value(refused.pop(), int), shape=())
                y = trees.mapped(functools.partial(np.add, zero), y)
            return y
        except Exception as error:
            if error is graph.refusal:
                raise
            graph.refuse(f"on a graph's values, its forward raised {error!r}")
        finally:
            graph.place, graph.float = outer
            layer._minidl.shapes = shapes  # those that it has just seen hold free sizes

    def _as_value(self, x: Any, keeps_dtype: bool) -> Value:
        x = self.graph.value(x)
        return x if keeps_dtype or x.dtype.kind != "f" else x.astype(float, copy=False)

    def _form_of(self, layer: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
        """What to run in place of this `forward`."""
        if forward in (Sequential.forward, Chain.forward, layers.Parallel.forward):
            return self._through(Chain.forward if forward is Sequential.forward else forward)
        ours = next(base for base in type(layer).__mro__ if is_ours(base))
        helpers = [name for name, _ in inspect.getmembers(ours, inspect.isfunction) if not hasattr(layers.Layer, name)]
        return forward if overrides(layer, *helpers) else CONVERTERS.get(forward, forward)

    def _through(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A container's `forward`, whose layers then come to `run` as well."""

        def routed(path: Any) -> list[Any]:
            return [Altered(each, forward=functools.partial(self._forward, each)) for each in path]

        def run(container: Any, x: Tree, ctx: Context) -> Tree:
            inside = routed(getattr(container, "layers", ()))
            return forward(Altered(container, layers=inside, paths=lambda: [*map(routed, container.paths())]), x, ctx)

        return run

    def _forward(self, layer: Any, x: Tree, ctx: Context) -> Tree:
        ctx._made_for = id(layer)
        patch = vars(layer).get("forward")
        return self.run(layer, (lambda _, *given: patch(*given)) if patch else type(layer).forward, x, ctx)

    def _refuse_draws(self) -> Any:
        self.graph.refuse("it draws random numbers when it predicts. Take them as an input, or draw only in training")


def written(model: Sequential, inputs: Inputs, wide: list[layers.Layer], dtype: type) -> tuple[Graph, Tree]:
    """The model's graph and outputs. An axis whose length the code needs as a plain number is struck from `inputs`."""

    def write(rows: int, first: Graph | None = None) -> tuple[Graph, Tree]:
        writing = Writing(model, wide, rows, first)
        try:
            outputs = writing.write(inputs, dtype)
        except ValueError:
            if not writing.graph.fixed:
                raise
        if not writing.graph.fixed:
            return writing.graph, outputs
        _fix(inputs, writing.graph.fixed)
        return write(rows, first)

    def checked(prime: int) -> tuple[Graph, Tree]:
        graph, outputs = write(prime)
        for rows in CHECKED_ROWS:
            for step, other in itertools.zip_longest(_steps(graph, outputs), _steps(*write(rows, graph))):
                if step != other:
                    raise ValueError(
                        f"Cannot export {(step or other)[1]}: it did something else for a batch of {rows} "
                        f"than for one of {prime}. It must treat any batch size alike, and draw no random numbers."
                    )
        return graph, outputs

    with contextlib.suppress(ValueError):
        return checked(PRIMES[0])
    return checked(PRIMES[1])


def _fix(inputs: Inputs, places: dict[str, str]) -> None:
    for name, (shape, free) in inputs.items():
        for axis in [axis for axis, label in free.items() if label in places]:
            reason = f"{places[free.pop(axis)]} needs a plain number for it"
            notices.notify(f"The ONNX file fixes axis {axis} of {name} at {shape[axis - 1]}, since {reason}.")


def _steps(graph: Graph, outputs: Tree) -> list[tuple[Node, str]]:
    """All that was done, and by which layer. A constant's name is a digest of its numbers."""
    return [*graph.nodes.values(), (Node("Identity", tuple(y.name for y in trees.leaves(outputs))), graph.place)]
