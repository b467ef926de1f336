"""`Model`: layers, with all that it takes to run and to train them."""

import contextlib
import copy
import threading
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import DTypeLike

from minidl.engine import backend, reuse
from minidl.engine.cache import Executors
from minidl.engine.data import Data, Seen
from minidl.engine.plan import Plan, Task
from minidl.engine.state import TrainingState
from minidl.engine.step import Executor
from minidl.engine.streams import Source
from minidl.layers import Layer, Standardize
from minidl.layers.containers import Chain
from minidl.layers.padding import ends_padded
from minidl.losses import Loss
from minidl.optimizers import Optimizer
from minidl.support import Shape, whole
from minidl.support.validation import all_finite

_BUILDING = threading.RLock()  # two threads may be the first to call predict
_NOTHING_TO_UNDO = contextlib.nullcontext()


class DivergenceError(ValueError, ArithmeticError):
    """The loss or the weights stopped being finite. The model keeps the weights from before that step.

    Examples:
        >>> from minidl import SGD, Dense, DivergenceError, MeanSquaredError, Sequential
        >>> model = Sequential([Dense(1)], loss=MeanSquaredError(), optimizer=SGD(9))
        >>> try:
        ...     model.fit([[9]], [1], epochs=99, verbose=False)
        ... except DivergenceError:
        ...     print("lower the learning rate")
        lower the learning rate
    """


class Model(Chain):
    """Its methods take checked `Data`. One that raises leaves the model as it was."""

    def __init__(self, layers: Iterable[Layer], seed: int | None, dtype: DTypeLike, lr_scale: float) -> None:
        super().__init__(layers, lr_scale=lr_scale)
        reuse.check_not_trained_as_another(self)
        if not any(dtype == name or dtype is getattr(np, name) for name in ("float32", "float64")):
            raise ValueError(f'dtype must be "float32" or "float64", but it is {dtype!r}.')
        self.dtype = np.dtype(dtype)
        self.seed = None if seed is None else whole("seed", seed, least=0)
        self.rng = np.random.default_rng(self.seed)
        self.input_shape: Shape | None = None
        self.loss: Loss | None = None
        self.optimizer: Optimizer | None = None
        first = next(iter(self.layers), None)
        known = first.seen if isinstance(first, Model) else getattr(first, "_seen", Seen())
        self.seen: Seen = Seen(known.columns, None, known.x_range, known.split)
        self.executors = Executors()

    def build_for(self, input_shape: Shape) -> None:
        """Build the layers for rows of this shape. If they do not fit it, none is left half built."""
        with self.unbuilt_on_error():
            if self.input_shape is None:
                self.prepare(input_shape, self.rng, self.dtype)
                self.note_scales()

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        shape = super().prepare(input_shape, rng, dtype)
        ends_padded(self)  # refuses a layer that would read padded steps
        vars(self)["input_shape"] = input_shape if self.input_shape is None else self.input_shape
        return shape

    def unbuilt_on_error(self) -> contextlib.AbstractContextManager[None]:
        """A block that may build the model. If it raises, the model is unbuilt again and fits any shape."""
        return self._building() if self.input_shape is None else _NOTHING_TO_UNDO

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with _BUILDING:
            unbuilt = (layer for layer in self.walk() if not layer.built)
            before = TrainingState.snapshot(self, (), unbuilt) if self.input_shape is None else None
            try:
                yield
            except BaseException:
                if before:
                    before.restore(self)
                    self.executors = Executors()
                raise

    def executor(self, data: Data, loss: Loss | None = None, **wants: bool) -> Executor:
        """What runs the layers, and perhaps a loss, on rows like these. `wants` are fields of a `Task`."""
        return self.executors.get(self, _task(data, **wants), loss, data.columns)

    def outputs_for(self, source: Source, batch_size: int | None) -> np.ndarray:
        """The outputs for all the rows, in a new array."""
        if isinstance(source, Data):
            return self.executor(source).infer(source, batch_size)[0]
        outputs = [self.outputs_for(data, batch_size) for data in source.pieces()]
        if len(shapes := {each.shape[1:] for each in outputs}) > 1:
            raise ValueError(f"The batches give outputs of shapes {sorted(shapes)}: call predict on each by itself.")
        return np.concatenate(outputs)

    def take_steps(self, data: Data, batches: np.ndarray, where: str, **wants: bool) -> list[np.ndarray]:
        """Take a step for each row of `batches`, or none if any fails. Gives the plan's results."""
        optimizer, executor = self.optimizer, self.executor(data, self.loss, training=True, **wants)
        assert optimizer is not None
        if not optimizer.has_packed(executor.plan.learners):
            optimizer.pack(executor.plan.learners)
            executor = self.executor(data, self.loss, training=True, **wants)  # packing moved the weights
        plan, statistics = executor.plan, executor.plan.statistics
        if statistics and any(isinstance(part, Standardize) and not part.adapted for part in plan.parts):
            raise ValueError("Standardize has not seen the data yet: call its .adapt(x) first.")
        for pack in optimizer.packs:
            pack.clear_gradients()  # which an open loop left behind
        before = TrainingState.snapshot(self, [*plan.learners, *statistics])
        try:
            with np.errstate(all="ignore"):
                results = executor.train(data, batches, optimizer, self.rng)
            loose = results[0], *(each.value for each in statistics)
            if not (all(map(all_finite, loose)) and all(pack.is_finite() for pack in optimizer.packs)):
                raise DivergenceError(
                    f"Training diverged at {where}: the loss or the weights were no longer finite. "
                    "The model keeps its weights from before that step. "
                    "Lower the learning rate, scale the inputs, or set clip_norm."
                )
        except BaseException:
            before.restore(self)
            self.zero_grad()
            optimizer.unpack()  # whose spare rows may hold gradients of the step that failed
            raise
        for parameter in plan.bystanders:
            parameter.grad[...] = 0
        return results

    def remember(self, data: Data) -> None:
        """Note that the model trains on this data."""
        if self.seen.x_range is None or (self.optimizer and self.optimizer.steps <= 1):
            reuse.note_trained(self)
        if (seen := self.seen_with(data)) != self.seen:
            self.set_seen(seen)

    def seen_with(self, data: Data) -> Seen:
        """What the model will have seen once it trains on this data."""
        seen, ends = data.seen or self.seen, (*data.x_range, *(self.seen.x_range or ()))
        return Seen(seen.columns, seen.target_columns, (min(ends), max(ends)), seen.split)

    def set_seen(self, seen: Seen) -> None:
        """Also leave the columns and the split on a first layer with weights, for a model that starts with it."""
        self.seen, lasting = seen, Seen(seen.columns, split=seen.split)
        for first in self.layers[:1]:
            if getattr(first, "_seen", Seen()) != lasting and first.state():
                vars(first)["_seen"] = lasting

    @contextlib.contextmanager
    def showing_gradients(self) -> Iterator[None]:
        """A block in which each `.grad` is that of the last step, which had `keeps_gradients`."""
        packs = self.optimizer.packs if self.optimizer else []
        for pack in packs:
            pack.flat[1] = pack.kept_gradients
        try:
            yield
        finally:
            for parameter in (parameter for pack in packs for parameter in pack.parameters):
                parameter.grad[...] = 0

    def gradients_on(self, data: Data, loss: Loss, training: bool) -> list[np.ndarray]:
        """Every parameter's gradient over all the rows, found on stand-ins that leave the model alone."""
        task = _task(data, training=training, with_outputs=False)
        plan = Plan(self, task, loss.for_columns(data.columns), self.scales())
        plan = plan.with_arrays(lambda parameter: (parameter.value.copy(), np.zeros_like(parameter.grad)))
        no_update = Optimizer()  # it has packed nothing, so the gradients stay
        executor = self.executors.new(plan, backend.compiled(self.dtype))
        executor.train(data.weighed(), data.rows[None], no_update, copy.deepcopy(self.rng))
        return [parameter.grad for parameter in plan.learners]


def _task(data: Data, **wants: bool) -> Task:
    return Task(data.x.shape[1:], data.centring is not None, **wants)
