"""`Sequential`: the container, and the methods that users call."""

import contextlib
import copy
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl.engine import carrying, hints, intake, running
from minidl.engine.cache import Executors
from minidl.engine.data import Seen, mean_loss
from minidl.engine.state import TrainingState
from minidl.layers import Context, Layer, summary, weights
from minidl.layers.base import LayerBooks
from minidl.layers.containers import Chain, forward_along
from minidl.layers.context import is_frozen
from minidl.layers.padding import ends_padded
from minidl.layers.parts import replace_parts
from minidl.layers.scopes import current
from minidl.losses import Loss
from minidl.losses.several import Several, as_loss
from minidl.metrics import Metric, named
from minidl.optimizers import Optimizer
from minidl.support import Shape, Snapshot, display, instance, overrides, trees, whole
from minidl.support.configurable import assignments
from minidl.training import scoring
from minidl.training.callbacks import Callback, listed
from minidl.training.fit import Fit
from minidl.training.history import History

_BUILDING = threading.RLock()  # two threads may be the first to call predict
_NOTHING_TO_UNDO = contextlib.nullcontext()


class _ModelBooks(LayerBooks):
    seen = Seen()
    #: Whether it stands for a part of another model.
    is_slice = False

    def __init__(self) -> None:
        super().__init__()
        self.executors = Executors()


class Sequential(Chain):
    """A model: layers applied one after another. It is a `Layer` itself, so models nest.

    It has `len`, indexing and iteration. A slice is a `Sequential` that shares the layers, and assigning to
    its `lr_scale` sets theirs. Layers that are built keep their weights in a new model, so exactly the layers
    of a trained model are refused for another.

    Args:
        layers: The layers, in order.
        input_shape: The shape of one row, or a tuple or a dict of them. Without it, the model is built when it
            first sees data.
        seed: Drives the initial weights, shuffling and dropout. Only the outermost model's counts.
        dtype: `"float32"` or `"float64"`.
        loss: What `fit` minimises and `evaluate` reports: a loss, an [`Objective`][minidl.Objective], or a tuple or
            a dict with a loss or None for each output.
        loss_weights: What multiplies each of those losses, in the same form. One that is left out is 1.
        optimizer: What `fit` and `train_step` update with.
        lr_scale: Multiplies the updates of every layer inside. 0 freezes them.

    Attributes:
        history: The figures of every epoch so far.
        stop_training: A callback sets this to end `fit`.

    Examples:
        >>> from minidl import Adam, CrossEntropy, Dense, Sequential, Softmax, Tanh
        >>> x, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
        >>> model = Sequential([Dense(8), Tanh(), Dense(2), Softmax()], seed=0)
        >>> history = model.fit(x, y, loss=CrossEntropy(), optimizer=Adam(0.05), epochs=100, verbose=False)
        >>> model.predict(x).argmax(axis=1).tolist()
        [0, 1, 1, 0]
    """

    stop_training = False
    _kind_of_books = _ModelBooks

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        input_shape: Any = None,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        loss: Any = None,
        loss_weights: Any = None,
        optimizer: Optimizer | None = None,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(layers, lr_scale=lr_scale)
        hints.check_not_trained_as_another(self)
        if not any(dtype == name or dtype is getattr(np, name) for name in ("float32", "float64")):
            raise ValueError(f'dtype must be "float32" or "float64", but it is {dtype!r}.')
        self.dtype = np.dtype(dtype)
        self.seed = None if seed is None else whole("seed", seed, least=0)
        self.rng = np.random.default_rng(self.seed)
        self.input_shape: Any = None
        self.loss: Loss | None = None if loss is None else as_loss(loss, loss_weights)
        self.optimizer: Optimizer | None = None if optimizer is None else instance("optimizer", optimizer, Optimizer)
        self.history = History()
        self.metrics: scoring.Metrics = {}
        if self.layers and (known := self.layers[0]._minidl.seen):
            self._minidl.seen = known._replace(target_columns=None)
        if input_shape is not None:
            self.build_for(_as_shapes(input_shape))

    def fit(
        self,
        x: ArrayLike | Iterable[Any],
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int | None = 128,
        shuffle: bool = True,
        steps_per_epoch: int | None = None,
        validation_data: Iterable[Any] | None = None,
        validation_split: float | None = None,
        validation_steps: int | None = None,
        metrics: Iterable[Metric] | None = None,
        sample_weight: ArrayLike | None = None,
        callbacks: Iterable[Callback] | None = None,
        verbose: bool = True,
    ) -> History:
        """Train for `epochs` more passes over the data, and return those epochs' figures.

        Args:
            x: The inputs, `(n, ...)`: an array, a memory map, nested lists, a DataFrame or SciPy's sparse
                rows, or a tuple or a dict of those.
                With no `y`, any iterable of batches `(x, y)` or `(x, y, sample_weight)`, taken as they come.
            y: The targets, as the loss takes them.
            loss: Becomes `self.loss`, so a later `fit` needs none.
            loss_weights: For several losses, as in the constructor. They are remembered with them.
            optimizer: Becomes `self.optimizer`, likewise.
            epochs: How many passes to make.
            batch_size: Rows for each update. None is all of them.
            shuffle: Whether each epoch takes the rows in a new order.
            steps_per_epoch: How many of a stream's batches make an epoch. The next epoch goes on from there, and
                a stream that ends starts afresh if it can.
            validation_data: `(x, y)` or `(x, y, sample_weight)`, or an iterable of such batches. It is scored
                after each epoch, as `val_loss` and so on.
            validation_split: The share of rows to hold out for that instead. They are shuffled, or are the
                last ones if `shuffle` is False, and are the same for every model and every `fit` on this data.
            validation_steps: How many batches of a validation stream to score: its first, or a generator's next.
            metrics: Names from [`minidl.metrics`][minidl.metrics], or functions `f(y_true, y_pred)`. They
                are remembered. The cross-entropies report accuracy by themselves. A dict has those of each output.
            sample_weight: A weight in the loss for each row, `(n,)`, or for each position, such as `(n, steps)`.
            callbacks: See [`Callback`][minidl.Callback].
            verbose: Whether to show progress.
        """
        loss, optimizer = self._loss(loss, loss_weights), self._optimizer(optimizer)
        asked, hooks = self._metrics(metrics), listed(callbacks)
        with self._unbuilt_on_error():
            data = intake.training_source(self, x, y, sample_weight, loss, steps_per_epoch)
            validation = validation_data, validation_split, validation_steps
            data, held_out = intake.hold_out(self, data, *validation, shuffle, loss)
            fit = Fit(self, data, held_out, loss, optimizer, asked, epochs, batch_size, shuffle, hooks, verbose)
        return fit.run()

    def train_step(self, x: Any, y: Any = None, *, sample_weight: ArrayLike | None = None) -> float:
        """Make one update on this batch with `self.loss` and `self.optimizer`. Returns the loss before it."""
        loss, optimizer = self._loss(None), self._optimizer(None)
        with self._unbuilt_on_error():
            data = intake.training_data(self, x, y, sample_weight, loss).weighed()
            optimizer.warn_if_spent()
            results = running.take_steps(self, data, data.rows[None], f"step {optimizer.steps + 1}", with_outputs=False)
        intake.remember(self, data)
        return mean_loss(results["losses"], data.weights_of(slice(None), results))

    def evaluate(
        self,
        x: ArrayLike | Iterable[Any],
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Iterable[Metric] | None = None,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """The loss and the metrics over all these rows. `loss` and `metrics` default to those of `fit`."""
        loss = self._loss(loss, loss_weights)
        with self._unbuilt_on_error():
            data = intake.source(self, loss, intake.checker(self, loss), x, y, sample_weight)
            wanted = scoring.metrics_for(loss, self._metrics(metrics), data.first)
            return scoring.evaluate(self, data, loss, wanted, batch_size)

    def predict(self, x: ArrayLike | Iterable[Any], *, batch_size: int | None = None) -> Any:
        """The outputs, `(n, ...)`, in a new array. Several threads may call this at once.

        `x` is as in `fit`, and its rows may have any shape that the weights fit. Large inputs are split into
        chunks by themselves, so `batch_size` is only for bounding the memory of a layer that is not `rowwise`.
        """
        return running.outputs_for(self, intake.input_source(self, x), batch_size)

    def advance(self, x: Any, state: carrying.State | None = None) -> tuple[Any, carrying.State]:
        """The outputs for the next steps of some sequences, `(n, steps, ...)`, and the state to pass with the next.

        However the sequences are cut, the outputs joined are those of `predict` on the whole. A state never changes,
        so it may be used twice, and `state[rows]` has some of its rows.
        """
        return carrying.advance(self, intake.inputs(self, x), state)

    def replace(self, old: Layer, new: Layer) -> None:
        """Put `new` wherever `old` stands, at any depth. It may hold `old`, and its own weights start unfrozen."""
        layers = [*self.walk()]
        if not any(old is layer for layer in layers[1:]):
            raise ValueError(f"{old!r} is not a layer of this model. Pick one by indexing, as in model[2][0].")
        added = [layer for layer in instance("new", new, Layer).walk() if all(layer is not each for each in layers)]
        scales, before = self.scales(), Snapshot([*layers, *added])
        try:
            for layer in layers:
                replace_parts(layer, {id(old): new})
            if self.input_shape is not None:
                self.prepare(self.input_shape, self.rng, self.dtype)
        except BaseException:
            before.restore()
            raise
        for layer in old.walk():
            if layer.scales() and not any(scales[parameter] for parameter in layer.scales()):
                layer._minidl.is_thawed = False
        for layer in added[:1]:
            layer._minidl.is_thawed = True
        assignments.last = object()
        self.note_scales()

    @property
    def loss_weights(self) -> Any:
        """Those of several losses, or else None."""
        return self.loss.weights if isinstance(self.loss, Several) else None

    @loss_weights.setter
    def loss_weights(self, weights: Any) -> None:
        self.loss = as_loss(self.loss, weights)

    def activations(self, x: ArrayLike) -> list[np.ndarray]:
        """Each layer's output for `x`, as in `predict`."""
        data, outputs, ctx = intake.inputs(self, x), [], Context(rng=0)
        x, ctx.needs_backward = data.for_layers(), False
        with hints.checking_shape(self, data):
            for layer in self.layers:
                x = forward_along((layer,), x, ctx)
                outputs.append(trees.mapped(lambda array: np.array(array, self.dtype, order="C"), x))
        return outputs

    def gradients(
        self,
        x: ArrayLike,
        y: Any = None,
        *,
        loss: Any = None,
        loss_weights: Any = None,
        sample_weight: ArrayLike | None = None,
        training: bool = False,
    ) -> list[np.ndarray]:
        """The gradient of the loss for each of `parameters()`, frozen or not. The model does not change.

        By default this is the loss that `evaluate` reports. `training` turns on dropout and batch statistics.
        """
        loss = self._loss(loss, loss_weights)
        with self._unbuilt_on_error():
            return running.gradients_on(self, intake.examples(self, x, y, sample_weight, loss), loss, training)

    def context(self, training: bool = False) -> Context:
        """A context for one `forward` and its `backward`, for a loop of your own."""
        ctx = Context(training, self.rng)
        ctx.frozen = is_frozen(self)
        return ctx

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The outputs for a batch, keeping in `ctx` what `backward` needs."""
        ctx.is_nested |= not current.get().has_values  # symbols need no checking
        return super().forward(x, ctx) if ctx.is_nested else running.open_forward(self, intake.inputs(self, x), ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        """Add to the gradients of the parameters that are not frozen, and return the input's gradient."""
        return super().backward(grad, ctx) if ctx.is_nested else running.open_backward(self, grad, ctx)

    def build(self, *args: Any, **kwargs: Any) -> None:
        """A hook for subclasses. To build a model, give it `input_shape=`, or data."""
        if not overrides(self, "build"):
            raise TypeError(
                "Sequential.build makes no weights. Give the model input_shape= (one row's, with no batch axis), or "
                "just call fit or predict. Inside a layer of your own, call it as layer(x, ctx), which builds it."
            )

    def build_for(self, input_shape: Shape) -> None:
        """Build the layers for rows of this shape. If they do not fit it, none is left half built."""
        with self._unbuilt_on_error():
            if self.input_shape is None:
                self.prepare(input_shape, self.rng, self.dtype)
                self.note_scales()

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        shape = super().prepare(input_shape, rng, dtype)
        ends_padded(self)  # refuses a layer that would read padded steps
        vars(self)["input_shape"] = input_shape if self.input_shape is None else self.input_shape
        return shape

    def _unbuilt_on_error(self) -> contextlib.AbstractContextManager[None]:
        """A block that may build the model. If it raises, the model is unbuilt again and fits any shape."""
        return self._building() if self.input_shape is None else _NOTHING_TO_UNDO

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        with _BUILDING:
            unbuilt = [layer for layer in self.walk() if not layer.built]
            before = TrainingState.snapshot(self, (), unbuilt) if self.input_shape is None else None
            try:
                yield
            except BaseException:
                if before:
                    before.restore(self)
                    self._minidl.executors = Executors()
                raise

    def get_weights(self, *, named: bool = False) -> Any:
        """Copies of the weights and running statistics, in layer order and in Keras's layouts.

        They are a list or, if `named`, a dict by their paths in a model file, such as `layers.0.weights`.
        """
        return weights.read_named(self) if named else weights.read(self)

    def set_weights(self, arrays: Iterable[ArrayLike] | Mapping[str, ArrayLike]) -> None:
        """Copy in arrays like those of `get_weights`: all of them, or any by name. If one is wrong, nothing changes."""
        weights.write(self, arrays)

    def summary(self) -> None:
        """Print each layer with its output shape and its number of parameters, and whether the model is compiled."""
        print(display.as_text(summary.table(self, self.input_shape)))
        if self.input_shape is not None:
            print(self._minidl.executors.report(self, self.input_shape, self.loss, self.optimizer))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for [`load`][minidl.load]. If that fails, an earlier file there stays whole."""
        from minidl.storage import file  # here, as it would slow `import minidl`

        file.save(self, path)

    def copy(self) -> Sequential:
        """An independent model with the same weights, optimizer state and random state."""
        twin = copy.deepcopy(self)
        twin._minidl.is_slice = False
        return twin

    def saved_settings(self) -> dict[str, Any]:
        if overrides(self, "__init__"):
            return self.settings()
        later = (
            "input_shape",
            "dtype",
            "loss",
            "loss_weights",
            "optimizer",
        )  # a model file sets these once the layers exist
        return {name: value for name, value in self.settings().items() if name not in later}

    def _checked(self, name: str, value: Any) -> Any:
        if name in ("seed", "dtype", "input_shape"):
            raise ValueError(f"A model's {name} cannot be assigned. Pass it to Sequential.")
        if name == "lr_scale" and (self._minidl.is_slice or self._minidl.passes_scale_on):
            for layer in self.layers:
                layer.lr_scale = value
            self._minidl.passes_scale_on = True
        if name in ("loss", "optimizer"):
            return value and (as_loss(value) if name == "loss" else instance(name, value, Optimizer))
        if name == "layers" and self.input_shape is not None:
            Chain(value := Chain(value).layers).prepare(self.input_shape, self.rng, self.dtype)
        return Chain(value).layers if name == "layers" else value

    def _loss(self, given: Any, weights: Any = None) -> Loss:
        if given is None and self.loss is None:
            raise ValueError("The model has no loss. Pass one to Sequential or fit, such as loss=CrossEntropy().")
        return as_loss(self.loss if given is None else given, weights)

    def _optimizer(self, given: Any) -> Optimizer:
        if given is None and self.optimizer is None:
            raise ValueError("The model has no optimizer. Pass one to Sequential or fit, such as optimizer=Adam().")
        return instance("optimizer", self.optimizer if given is None else given, Optimizer)

    def _metrics(self, given: Iterable[Metric] | None) -> scoring.Metrics:
        return self.metrics if given is None else named(given)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    def __getitem__(self, index: int | slice) -> Layer:
        if not isinstance(index, slice):
            return self.layers[index]
        part = Sequential([], seed=self.seed, dtype=self.dtype, lr_scale=self.lr_scale)
        part.layers, part._minidl.is_slice = self.layers[index], True
        start, _, step = index.indices(len(self))
        if self.input_shape is not None and step == 1:
            part.prepare(Chain(self.layers[:start]).output_shape(self.input_shape), part.rng, part.dtype)
        seen = self._minidl.seen if start == 0 else Seen()
        part._minidl.seen = Seen(seen.columns, None, seen.x_range, self._minidl.seen.split)
        return part

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.layers)})"

    def _repr_html_(self) -> str:
        return display.html_table(summary.table(self, self.input_shape))


def _as_shapes(given: Any) -> Any:
    """What a user passed as `input_shape`."""
    if isinstance(given, Mapping):
        return {key: _as_shapes(member) for key, member in given.items()}
    sizes = given if isinstance(given, Sequence) else [given]
    if any(isinstance(each, tuple | list | Mapping) for each in sizes):
        return tuple(map(_as_shapes, sizes))
    return tuple(whole("Each size in input_shape (no batch axis)", size) for size in sizes)


def load(path: str | os.PathLike[str]) -> Sequential:
    """Open a file that `Sequential.save` wrote. The model predicts, and trains on, exactly as it would have.

    Nothing that the file names is imported or run. Classes of your own must be defined first.

    Raises:
        ValueError: If the file is damaged, is not a minidl model, or is from a newer format.

    Examples:
        >>> from minidl import Dense, Sequential, load
        >>> Sequential([Dense(2)], input_shape=(3,)).save("model.safetensors")
        >>> load("model.safetensors")
        Sequential([Dense(units=2)])
    """
    from minidl.storage import file

    return file.load(path)
