"""Running a model on the next piece of a sequence, with what its layers have kept of the earlier pieces."""

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

from minidl.engine import hints, running
from minidl.engine.data import Arrays, Data
from minidl.layers.attention import GROWS
from minidl.layers.containers import check_causal
from minidl.support import trees

if TYPE_CHECKING:
    from minidl.sequential import Sequential

LEAST_ROOM = 64  # steps. It then doubles, so a long text needs few recordings


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """What `advance` carries from one call to the next. It never changes, so it may be used any number of times.

    `state[rows]` has just those rows, as for a beam search, and `steps` is how many steps there have been.
    """

    steps: int
    rows: int
    _owner: Any = dataclasses.field(repr=False)
    #: For each layer that keeps anything, its arrays.
    _kept: list[Arrays] = dataclasses.field(repr=False)
    #: An array that grows has spare room. Only the call that takes this ticket may fill it, and any other copies.
    _ticket: list[bool] = dataclasses.field(repr=False, default_factory=list)

    def __getitem__(self, rows: Any) -> State:
        numbers = np.arange(self.rows)[rows].reshape(-1)
        kept = [{name: array[numbers] for name, array in arrays.items()} for arrays in self._kept]
        return State(self.steps, len(numbers), self._owner, kept)

    def _with_room(self, room: int) -> list[Arrays]:
        """The arrays, of which those that grow have `room` steps, end in zeros and may be added to."""
        try:
            is_first_use = self._ticket.pop()
        except IndexError:
            is_first_use = False
        kept = [dict(arrays) for arrays in self._kept]
        for arrays, name, axis in _growing(kept):
            if not is_first_use or arrays[name].shape[axis] != room:
                so_far = arrays[name][_along(axis, 0, self.steps)]
                arrays[name] = np.zeros((*so_far.shape[:axis], room, *so_far.shape[axis + 1 :]), so_far.dtype)
                arrays[name][_along(axis, 0, self.steps)] = so_far
        return kept


def _growing(kept: list[Arrays]) -> list[tuple[Arrays, str, int]]:
    return [(arrays, name, int(name[-1])) for arrays in kept for name in arrays if GROWS in name]


def _along(axis: int, start: int, stop: int) -> tuple[slice, ...]:
    return *[slice(None)] * axis, slice(start, stop)


def advance(model: Sequential, data: Data, state: State | None) -> tuple[Any, State]:
    """The outputs for these steps, and the state after them."""
    watch = model._minidl.executors.watch(model)
    if not watch.is_causal:
        check_causal(model)
        watch.is_causal = True
    if not (shape := trees.first(data.input_shape)):
        raise ValueError("advance takes sequences, (n, steps, ...). For one step of each, pass x[:, None].")
    owner = [*map(id, watch.books)], watch.books  # which stay alive, so that no id is used again
    state = State(0, len(data), owner, []) if state is None else state
    if not isinstance(state, State) or state._owner[0] != owner[0]:
        what = "comes from another model, or from other layers" if isinstance(state, State) else f"is {state!r:.60}"
        raise ValueError(f"The state {what}. Pass one that this model's advance gave, or none to begin.")
    if state.rows != len(data):
        raise ValueError(f"The state has {state.rows} rows, but x has {len(data)}. To choose rows, pass state[rows].")

    steps = state.steps + shape[0]
    room = max(LEAST_ROOM, 1 << (steps - 1).bit_length())
    before = state._with_room(room)
    arrays = {f"state {i} {name}": array for i, kept in enumerate(before) for name, array in kept.items()}
    data = dataclasses.replace(data, arrays=data.arrays | arrays)
    carried = tuple([(name, array.shape[1:]) for name, array in arrays.items()])
    with hints.checking_shape(model, data):
        executor = running.executor_for(model, data, room=room, carried=carried)
        results = executor.infer(data)
    after = executor.plan.state_in(results)
    for (earlier, name, axis), (latest, *_) in zip(_growing(before), _growing(after), strict=False):
        earlier[name][_along(axis, state.steps, steps)] = latest[name]
        latest[name] = earlier[name]
    return executor.plan.outputs_in(results), State(steps, len(data), owner, after, [True])
