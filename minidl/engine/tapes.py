"""Recording the work on one chunk, or a whole training step, and feeding the tape real arrays."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.engine import rounding, step
from minidl.engine.asking import Code, Listing, may_end
from minidl.engine.chunks import Draws, Results
from minidl.engine.data import Arrays, Data
from minidl.engine.plan import Plan, is_users, layers_of
from minidl.fast import Loop, PerStep, Tape, TraceError, gather
from minidl.layers import Context, Layer, Parameter
from minidl.layers.calls import real_steps_in
from minidl.layers.containers import Chain, Path
from minidl.layers.scopes import Pass, current
from minidl.losses.objective import Objective, Pursuit
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Layout, Pack
from minidl.support import Shape, leaving_no_trace, overrides, trees

AHEAD_VALUES = 2_000_000  # the most that is converted or drawn ahead of the steps that use it
AHEAD_STEPS = 64
type Shapes = tuple[tuple[str, Shape], ...]


class ChangesItselfError(Exception):
    """A replay would not repeat what the code does."""


class _NoGenerator(np.random.Generator):
    """Stands for `ctx.rng` in a recording, which would otherwise replay one draw for ever."""

    def __getattribute__(self, name: str) -> Any:
        raise TraceError("ctx.rng, in place of ctx.uniform or ctx.normal")


_NO_GENERATOR = _NoGenerator(np.random.PCG64(0))


class _OnTape(Pass):
    """Gives symbols for parameters. The gradients of those that do not learn are never read, so never computed."""

    has_values = False

    def __init__(self, tape: Tape, layouts: Sequence[Layout] = (), flats: Sequence[Any] = ()) -> None:
        super().__init__({})
        self.tape = tape
        self.symbols: dict[Parameter, Any] = {}
        for layout, flat in zip(layouts, flats, strict=True):
            self.grads |= layout.views_of(flat)

    def stored(self, parameter: Parameter) -> Any:
        if parameter not in self.symbols:
            self.symbols[parameter] = self.tape.existing(parameter.stored)
        return self.symbols[parameter]

    def record_loop(self, step: Callable[..., Any], state: list[Any], sequences: Any, reverse: bool) -> Any:
        return Loop(self.tape, len(trees.first(sequences)), reverse).record(step, state, sequences)


class _Sealed(Chain):
    """Built-in layers, which need not run again when the user's code around them does."""

    def __init__(self, layers: Path) -> None:
        self.layers = layers

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        return current.get().run(self, Chain.forward, x, ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return current.get().run(self, Chain.backward, grad, ctx)


class _LastOfUsers(Layer):
    """Ends a forward pass after which no user's code runs. If all so far was as recorded, so is the rest."""

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        carried = ctx._shared.carried
        may_end(x, real_steps_in(x, ctx), ctx.losses, ctx.follows_learning, carried and carried.after)
        return x

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return grad


def _is_all_in_forward(part: Any) -> bool:
    return isinstance(part, Objective | Pursuit) or hasattr(getattr(part, "_written_backward", None), "is_missing")


class Recorder:
    """Runs one plan's code on symbols. Where some of it is a user's, a `Listing` is kept to check the recording by."""

    def __init__(self, plan: Plan) -> None:
        self.plan = copy.copy(plan)
        #: For each piece of work and shape of batch, where its numbers have been seen to change.
        self.varying: dict[Any, set[tuple[int, int]]] = {}
        watched = [*plan.parts, *layers_of(plan.objective)]
        self.sealed = {id(part) for part in watched if isinstance(part, Layer) and _is_built_in(part)}
        if plan.users_parts:
            self.plan.fixed, self.plan.learning = self._with_seals(plan.fixed), self._with_seals(plan.learning)
        if plan.users_parts and all(map(_is_all_in_forward, plan.users_parts)):
            self.plan.learning += (_LastOfUsers(),)

    def _with_seals(self, layers: Path) -> Path:
        path: list[Layer] = []
        for is_built_in, group in itertools.groupby(layers, _is_built_in):
            run = tuple(group)
            path += [_Sealed(run)] if is_built_in else run
        self.sealed |= {id(layer) for layer in path if type(layer) is _Sealed}
        return tuple(path)

    def work(self, work: step.Work, scope: _OnTape, batch: Arrays, uniform: Any, listings: list[Listing]) -> Arrays:
        """What `work` gives for a batch of symbols."""
        plan = self.plan

        def code(batch: Arrays, uniform: Any) -> Arrays:
            return work(plan, Context(plan.task.training, _NO_GENERATOR, uniform), batch)

        return self.run(code, (work, shapes_of(batch)), plan.users_parts, scope, batch, uniform, listings)

    def run(
        self, code: Code, key: Any, users: list[Any], scope: _OnTape, arrays: Any, uniform: Any, listings: list[Listing]
    ) -> Any:
        """`code(arrays, uniform)`, provided that a replay would do the same. `users` are the user's parts in it."""
        if not users:
            with scope:
                return code(arrays, uniform)
        listing = Listing(code, self.varying.setdefault(key, set()), self.sealed, self.plan.learners)
        with leaving_no_trace(users) as before:
            with scope:
                results = listing.record(scope.tape, arrays, uniform)
            if changed := before.changed():
                raise ChangesItselfError(f"{changed} changes in each call, and a replay would not repeat that")
            if listing.ask() != "same":
                names = " or ".join(dict.fromkeys(type(part).__name__ for part in users))
                raise ChangesItselfError(f"{names} computes something else in each call, which a replay would not")
        listings.append(listing)
        return results


def _is_built_in(layer: Layer) -> bool:
    return not any(map(is_users, layer.walk()))


def shapes_of(arrays: Arrays) -> Shapes:
    """What a recording for these arrays is kept under."""
    return tuple([(name, array.shape) for name, array in arrays.items()])


class ChunkTape:
    """Some work on arrays of these shapes. Its tape takes those, the layouts' gradients, the draws and the results."""

    def __init__(self, recorder: Recorder, work: step.Work, shapes: Shapes, layouts: Sequence[Layout] = ()) -> None:
        self.tape = tape = Tape()
        self.listings: list[Listing] = []
        batch = {name: tape.argument(shape) for name, shape in shapes}
        scope = _OnTape(tape, layouts, [tape.argument((layout.size,)) for layout in layouts])
        draws = Draws(tape.argument, rows := shapes[0][1][0])
        results = recorder.work(work, scope, batch, draws.for_chunk(slice(0, rows)), self.listings)
        self.draws = [draw.shape for draw in draws.made]
        self.results = {name: tape.result(each) for name, each in results.items()}
        tape.finish()

    def run(self, ctx: Context | None, batch: Arrays, flats: Sequence[np.ndarray] = (), missing: int = 0) -> Arrays:
        """The work's results, in new arrays. The tape may be for more rows, of which these are `missing`."""
        arrays, results = [*batch.values()], {name: np.empty(shape, np.float32) for name, shape in self.results.items()}
        rows, draws = len(arrays[0]), []
        if self.draws:
            uniform = (ctx or Context(rng=0)).uniform
            draws = [uniform((rows, *shape[1:]) if missing else shape) for shape in self.draws]
        if not missing:
            self.tape.run([*arrays, *flats, *draws, *results.values()])
            return results
        self.tape.run([*(np.concatenate([array, array[:missing]]) for array in arrays + draws), *results.values()])
        return {name: result[:rows].copy() for name, result in results.items()}


class StepTape:
    """A whole step, from gathering the rows to the update, for batches of these shapes that are dealt into these lanes.

    Its tape takes the data's arrays, row numbers for each, the shares, the draws, the results and per-step scalars.
    """

    def __init__(self, recorder: Recorder, optimizer: Optimizer, shapes: Shapes, lanes: list[list[slice]]) -> None:
        self.tape = tape = Tape()
        self.listings: list[Listing] = []
        self.ahead: tuple[Any, int, Any] = None, 0, ()
        packs = optimizer._minidl.packs
        self.size = size = shapes[0][1][0]
        sources, numbers = [tape.argument(()) for _ in shapes], [tape.argument((size,)) for _ in shapes]
        shares, draws = tape.argument((size,)), Draws(tape.argument, size)
        results = Results(size, lambda shape, _: tape.argument(shape))
        flats = [[tape.existing(pack.gradients(lane)[0]) for pack in packs] for lane in range(len(lanes))]

        def batch_of(chunk: slice) -> Arrays:
            batch = {}
            for (name, shape), source, rows in zip(shapes, sources, numbers, strict=True):
                batch[name] = gather(source, rows[chunk], (chunk.stop - chunk.start, *shape[1:]))
            return batch | {"shares": shares[chunk]}

        if len(lanes) == 1:  # then threads share each large call
            scope, (chunk,) = _OnTape(tape, packs, flats[0]), lanes[0]
            results.put(0, recorder.work(step.learn, scope, batch_of(chunk), draws.for_chunk(chunk), self.listings))
        else:
            self._record_lanes(recorder, packs, lanes, flats, batch_of, draws, results)
        step.total_gradients(flats, shares, results.arrays.get("counted"))
        self._record_update(recorder, optimizer)
        self.results = {name: result.shape for name, result in results.arrays.items()}
        self.draws = [draw.shape for draw in draws.made]
        *self.draw_starts, self.drawn = itertools.accumulate([0, *(draw.size for draw in draws.made)])
        tape.finish()

    def _record_lanes(
        self,
        recorder: Recorder,
        packs: list[Pack],
        lanes: list[list[slice]],
        flats: list[list[Any]],
        batch_of: Callable[[slice], Arrays],
        draws: Draws,
        results: Results,
    ) -> None:
        """Equal chunks share one recording."""
        tape, recordings = self.tape, {}
        for lane, chunks in enumerate(lanes):
            tape.lane = lane
            for flat in flats[lane] if lane else ():  # by the thread that will have it in its cache
                flat[...] = 0
            for chunk in chunks:
                batch = batch_of(chunk)
                if (shapes := shapes_of(batch)) not in recordings:
                    recordings[shapes] = ChunkTape(recorder, step.learn, shapes, packs)
                    self.listings += recordings[shapes].listings
                recorded = recordings[shapes]
                drawn = [*map(draws.for_chunk(chunk), recorded.draws)]
                found = {name: tape.new(shape) for name, shape in recorded.results.items()}
                tape.include(recorded.tape, [*batch.values(), *flats[lane], *drawn, *found.values()])
                results.put(chunk.start, found)
        tape.lane = None

    def _record_update(self, recorder: Recorder, optimizer: Optimizer) -> None:
        tape, groups = self.tape, []
        for pack in optimizer._minidl.packs:
            if recorder.plan.task.keeps_gradients:
                tape.existing(pack.kept_gradients)[...] = tape.existing(pack.flat[1])
            rate, count = PerStep(functools.partial(_rates, pack)), PerStep(functools.partial(_counts, pack))
            groups.append(([[tape.existing(row) for row in pack.flat]], rate, count))
        users = [optimizer] if is_users(optimizer) or overrides(optimizer, "update", "decay") else []
        recorder.run(
            lambda groups, _: optimizer.apply(groups), "update", users, _OnTape(tape), groups, None, self.listings
        )

    def run(self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator) -> Arrays:
        """As `Eager.train`. Batches with too few rows are filled out with some that have no share."""
        results = {name: np.empty((len(batches), *shape), np.float32) for name, shape in self.results.items()}
        converted = sum(each.size // len(each) for each in data.arrays.values() if not _is_readable(each))
        at_once = max(1, AHEAD_VALUES // (self.drawn + batches.shape[1] * (converted + 1)))
        for first in range(0, len(batches), at_once):
            rooms = [result[first:] for result in results.values()]
            self._run_some(data, batches[first : first + at_once], optimizer, rng, rooms)
        return {name: each[:, : batches.shape[1]].reshape(-1, *each.shape[2:]) for name, each in results.items()}

    def _run_some(
        self, data: Data, batches: np.ndarray, optimizer: Optimizer, rng: np.random.Generator, results: list[np.ndarray]
    ) -> None:
        (count, rows), shares = batches.shape, data.shares(batches)
        if missing := self.size - rows:
            batches = np.concatenate([batches, batches[:, :missing]], axis=1)
            shares = np.concatenate([shares, np.zeros((count, missing), shares.dtype)], axis=1)
        sources, moving = [], []  # what moves on from step to step
        for array in data.arrays.values():
            is_readable = _is_readable(array)
            sources.append(array if is_readable else data.take(array, batches.ravel()))
            moving.append(batches.astype(np.int32) if is_readable else _in_turn(batches.shape))
        moving.append(shares)
        if self.drawn:
            if missing or data.real_length:
                draw = functools.partial(rounding.draws, rng, self.draws, (self.size, rows), data.real_length)
                draws = np.stack([draw() for _ in range(count)])
            else:
                draws = rng.random((count, self.drawn), np.float32)
            moving += [draws[:, start:] for start in self.draw_starts]
        moving += results
        if self.tape.per_step:
            moving.append(self._scalars(optimizer, count))
        strides, done = [0] * len(sources) + [array.strides[0] for array in moving], 0
        while done < count:
            steps = optimizer.until_flush(count - done)
            self.tape.run(sources + ([each[done:] for each in moving] if done else moving), steps, strides)
            optimizer.advance(steps)
            done += steps

    def _scalars(self, optimizer: Optimizer, count: int) -> np.ndarray:
        """A row for each of the next steps. At a fixed rate, more are worked out for the calls to come."""
        is_fixed, counts = type(optimizer.lr) is float, [pack.memories[0].steps for pack in optimizer._minidl.packs]
        key, first, table = self.ahead
        wanted = optimizer.lr, [each - counts[0] for each in counts]
        if not is_fixed or key != wanted or not first <= counts[0] <= first + len(table) - count:
            length = max(count, AHEAD_STEPS) if is_fixed else count
            ahead = np.array(optimizer.rates(length)), np.arange(1, length + 1)
            table = np.array([each.evaluate(ahead) for each in self.tape.per_step], np.float32).T.copy()
            _, first, _ = self.ahead = wanted, counts[0], table
        return table[counts[0] - first :]


def _rates(pack: Pack, ahead: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return ahead[0] * pack.lr_scale


def _counts(pack: Pack, ahead: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return ahead[1] + pack.memories[0].steps


def _in_turn(shape: Shape) -> np.ndarray:
    return np.arange(shape[0] * shape[1], dtype=np.int32).reshape(shape)


def _is_readable(rows: Any) -> bool:
    """Whether the kernels can gather from it as it is."""
    is_plain = isinstance(rows, np.ndarray) and rows.flags.c_contiguous and rows.flags.aligned
    return is_plain and rows.dtype == np.float32 and len(rows) < 2**31
