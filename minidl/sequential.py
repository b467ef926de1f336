"""`Sequential`: the container, and the methods that users call."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minidl import adapting, building, intake, ops, reuse, scoring, summary, training, validation
from minidl import metrics as metric_functions
from minidl.callbacks import Callback
from minidl.history import History, html_table
from minidl.intake import Data, Seen
from minidl.layers import Context, Layer, Parameter, Standardize
from minidl.layers.activations import Sigmoid, Softmax, inside
from minidl.layers.containers import Chain
from minidl.losses import LogLoss, Loss
from minidl.metrics import Metric
from minidl.optimizers import Optimizer
from minidl.progress import Progress
from minidl.runners import Runners, gradients_of
from minidl.settings import Shape, instance, whole


class Sequential(Chain):
    """A model: layers applied one after another. It is a `Layer` itself, so models nest.

    It has `len`, indexing and iteration. A slice is a `Sequential` that shares the layers, and assigning to
    its `lr_scale` sets theirs. Layers that are built keep their weights in a new model, so exactly the layers
    of a trained model are refused for another.

    Args:
        layers: The layers, in order.
        input_shape: The shape of one row. Without it, the model is built when it first sees data.
        seed: Drives the initial weights, shuffling and dropout. Only the outermost model's counts.
        dtype: `"float32"` or `"float64"`.
        loss: What `fit` minimises and `evaluate` reports.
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

    #: Whether it stands for a part of another model.
    _is_slice = False

    def __init__(
        self,
        layers: Iterable[Layer],
        *,
        input_shape: Sequence[int] | int | None = None,
        seed: int | None = None,
        dtype: DTypeLike = "float32",
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        lr_scale: float = 1.0,
    ) -> None:
        super().__init__(layers, lr_scale=lr_scale)
        reuse.check_not_trained_as_another(self)
        if not any(dtype == name or dtype is getattr(np, name) for name in ("float32", "float64")):
            raise ValueError(f'dtype must be "float32" or "float64", but it is {dtype!r}.')
        self.dtype = np.dtype(dtype)
        self.seed = None if seed is None else whole("seed", seed, least=0)
        self.rng = np.random.default_rng(self.seed)
        self.loss: Loss | None = None if loss is None else instance("loss", loss, Loss)
        self.optimizer: Optimizer | None = None if optimizer is None else instance("optimizer", optimizer, Optimizer)
        self.metrics: scoring.Metrics = {}
        self.history, self.stop_training = History(), False
        self.input_shape: Shape | None = None
        first = self.layers[0] if self.layers else None
        self.seen: Seen = first.seen.of_inputs() if isinstance(first, Sequential) else Seen()
        self.runners = Runners()
        if input_shape is not None:
            sizes = input_shape if isinstance(input_shape, Sequence) else [input_shape]
            self.build_for(tuple(whole("Each size in input_shape (no batch axis)", size) for size in sizes))

    def _checked(self, name: str, value: Any) -> Any:
        if name in ("seed", "dtype", "input_shape"):
            raise ValueError(f"A model's {name} cannot be assigned. Pass it to Sequential.")
        if name == "lr_scale" and (self._is_slice or self.passes_scale_on):
            for layer in self.layers:
                layer.lr_scale = value
            self.passes_scale_on = True
        return getattr(Sequential(**{"layers": (), name: value}), name)

    def fit(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        loss: Loss | None = None,
        optimizer: Optimizer | None = None,
        epochs: int = 1,
        batch_size: int | None = 128,
        shuffle: bool = True,
        validation_data: Sequence[ArrayLike] | None = None,
        validation_split: float | None = None,
        metrics: Iterable[Metric] | None = None,
        sample_weight: ArrayLike | None = None,
        callbacks: Iterable[Callback] | None = None,
        verbose: bool = True,
    ) -> History:
        """Train for `epochs` more passes over the data, and return those epochs' figures.

        Args:
            x: The inputs, `(n, ...)`: an array, a memory map, nested lists or a DataFrame.
            y: The targets, as the loss takes them.
            loss: Becomes `self.loss`, so a later `fit` needs none.
            optimizer: Becomes `self.optimizer`, likewise.
            epochs: How many passes to make.
            batch_size: Rows for each update. None is all of them.
            shuffle: Whether each epoch takes the rows in a new order.
            validation_data: `(x, y)` or `(x, y, sample_weight)`, scored after each epoch as `val_loss`, ...
            validation_split: The share of rows to hold out for that instead. They are picked at random, or
                are the last ones if `shuffle` is False, and are the same in every later `fit` on this data.
            metrics: Names from [`minidl.metrics`][minidl.metrics], or functions `f(y_true, y_pred)`. They
                are remembered. The cross-entropies always report accuracy.
            sample_weight: A weight for each row in the loss.
            callbacks: See [`Callback`][minidl.Callback].
            verbose: Whether to show progress.
        """
        loss = self._required("loss", loss, Loss)
        optimizer = self._required("optimizer", optimizer, Optimizer)
        asked = self.metrics if metrics is None else metric_functions.named(metrics)
        epochs = whole("epochs", epochs)
        listed = callbacks if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
        hooks = [instance("A callback", callback, Callback) for callback in listed]
        with building.undone_on_error(self):
            seen = self.seen.with_names(x, y, self)
            data = self._training_data(x, y, sample_weight, loss, seen)
            wanted = scoring.metrics_for(loss, asked, data)
            seen = seen.with_split(shuffle) if validation_split else seen
            rows, held = intake.hold_out(self, data, validation_data, validation_split, loss, seen)
            data.weigh_against(rows)
            size = len(rows) if batch_size is None else min(whole("batch_size", batch_size), len(rows))
            plan = self.runners.training(self, data, loss, bool(wanted)).plan
            if (isinstance(plan.loss, LogLoss) and not plan.loss.from_logits) or (plan.mixes_rows and size < 2):
                gradients_of(self, data.subset(rows[:size][:32]), loss, True)  # only a trial can refuse these
            runs = training.batch_runs(len(rows), size, plan.mixes_rows)
            steps_per_epoch = sum(steps for steps, _ in runs)
            position = optimizer.position_for(self.state(), steps_per_epoch)
            if spent := optimizer.why_spent(position, steps_per_epoch):
                raise ValueError(spent)
            names = [side + name for side in (["", "val_"] if held else [""]) for name in ("loss", *wanted)]
            for callback in hooks:
                callback.check(self, names)

        # Nothing was refused, so the model may now change.
        self.loss, self.optimizer, self.metrics, self.seen = loss, optimizer, asked, seen.with_range(data)
        optimizer.position, optimizer.steps_per_epoch = position, steps_per_epoch
        adapting.adapt(self, data, rows)
        reuse.note_trained(self)

        def score(model: Sequential, held_out: bool) -> dict[str, float]:
            measure, (given, chosen) = self.loss or loss, (held or (None, None)) if held_out else (data, rows)
            if given is not None and model is not self:
                if isinstance(measure, LogLoss) and isinstance(model.loss, LogLoss):
                    measure = measure.but(from_logits=model.loss.from_logits)
                arguments: Any = (x, y, sample_weight) if given is data else [*(validation_data or ()), None][:3]
                given = intake.examples(model, arguments[0], arguments[1], arguments[2], measure, model.seen)
            return {} if given is None else model._figures(given, chosen, measure, wanted)

        progress = Progress(self.history.epochs + 1, epochs, steps_per_epoch, verbose)
        shuffle = shuffle and steps_per_epoch > 1
        return training.Fit(self, data, rows, runs, shuffle, score, wanted, hooks, progress).train(epochs)

    def train_step(self, x: ArrayLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None) -> float:
        """Make one update on this batch with `self.loss` and `self.optimizer`. Returns the loss before it."""
        loss, optimizer = self._required("loss", None, Loss), self._required("optimizer", None, Optimizer)
        seen = self.seen.with_names(x, y, self)
        with building.undone_on_error(self):
            data = self._training_data(x, y, sample_weight, loss, seen)
            layers = self.runners.training(self, data, loss, False).plan.every_layer
            if any(isinstance(layer, Standardize) and not layer.adapted for layer in layers):
                raise ValueError("Standardize has not seen the data yet: call its .adapt(x) first.")
            rows = np.arange(len(data.x))
            data.weigh_against(rows)
            optimizer.warn_if_spent()
            results = training.take_steps(self, data, rows[None], with_outputs=False)
        if results is None:
            raise training.DivergenceError.at(f"step {optimizer.steps + 1}")
        if self.seen.x_range is None or optimizer.steps == 1:
            reuse.note_trained(self)
        self.seen = seen.with_range(data)
        return scoring.mean_loss(data, rows, results[0])

    def evaluate(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        loss: Loss | None = None,
        metrics: Iterable[Metric] | None = None,
        sample_weight: ArrayLike | None = None,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """The loss and the metrics over all these rows. `loss` and `metrics` default to those of `fit`."""
        loss = self._required("loss", loss, Loss)
        asked = self.metrics if metrics is None else metric_functions.named(metrics)
        with building.undone_on_error(self):
            data = intake.examples(self, x, y, sample_weight, loss, self.seen)
            return self._figures(data, None, loss, scoring.metrics_for(loss, asked, data), batch_size)

    def predict(self, x: ArrayLike, *, batch_size: int | None = None) -> np.ndarray:
        """The outputs, `(n, ...)`, in a new array. Several threads may call this at once.

        Large inputs are split into chunks by themselves. `batch_size` is only needed to bound the memory of
        a model with a layer that is not `rowwise`.
        """
        data = intake.inputs(self, x, self.seen)
        return self.runners.inference(self, data).infer(data, None, batch_size)[0]

    def activations(self, x: ArrayLike) -> list[np.ndarray]:
        """Each layer's output for `x`, as in `predict`."""
        data, ctx = intake.inputs(self, x, self.seen), Context(rng=0)
        outputs = [data.for_layers(slice(None))]
        for position, layer in enumerate(self.layers):
            outputs.append(np.array(layer.forward(outputs[-1], ctx.child(position, layer)), order="C"))
        return [output.astype(self.dtype, copy=False) for output in outputs[1:]]

    def gradients(
        self,
        x: ArrayLike,
        y: ArrayLike,
        *,
        loss: Loss | None = None,
        sample_weight: ArrayLike | None = None,
        training: bool = False,
    ) -> list[np.ndarray]:
        """The gradient of the loss for each of `parameters()`, frozen or not. The model does not change.

        By default this is the loss that `evaluate` reports. `training` turns on dropout and batch statistics.
        """
        loss = self._required("loss", loss, Loss)
        with building.undone_on_error(self):
            return gradients_of(self, intake.examples(self, x, y, sample_weight, loss, self.seen), loss, training)

    def context(self, training: bool = False) -> Context:
        """A context for one `forward` and its `backward`, for a loop of your own."""
        ctx = Context(training, self.rng)
        ctx.frozen = self.lr_scale == 0
        return ctx

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        """The outputs for a batch, keeping in `ctx` what `backward` needs."""
        if ctx.is_nested:
            return super().forward(x, ctx)
        data = intake.inputs(self, x, self.seen)
        ctx.forward_passes += 1
        ctx.multiplications = len(data.x) * max((np.size(each.value) for each in self.state()), default=0)
        with ops.blas_threads_for(ctx.multiplications):
            return super().forward(data.for_layers(slice(None)), ctx)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        """Add to the gradients of the parameters that are not frozen, and return the input's gradient."""
        if ctx.is_nested:
            return super().backward(grad, ctx)
        if ctx.forward_passes > 1:
            raise ValueError(
                f"This context has been through {ctx.forward_passes} forward passes, and keeps only the last. "
                "Give each forward pass a context of its own: ctx = model.context()."
            )
        ctx.forward_passes = 0
        last, last_ctx = self, ctx
        while isinstance(last, Sequential) and last.layers:
            last, last_ctx = last[-1], last_ctx.child(len(last) - 1, last[-1])  # type: ignore[assignment]
        if type(last) in (Sigmoid, Softmax) and hasattr(last_ctx, "y"):
            last_ctx.y = inside(last_ctx.y)  # as the loss did, or the most wrong outputs would teach nothing
        scales = self.note_scales()
        frozen = {each: each.grad.copy() for each in self.state() if not scales.get(each)}
        with ops.blas_threads_for(getattr(ctx, "multiplications", 0)):
            input_grad = super().backward(grad, ctx)
        for parameter, before in frozen.items():
            parameter.grad[...] = before
        return input_grad

    def get_weights(self) -> list[np.ndarray]:
        """Copies of the weights and running statistics, in layer order and in Keras's layouts."""
        return [parameter.read() for parameter in self._weights()]

    def set_weights(self, arrays: Iterable[ArrayLike]) -> None:
        """Copy in arrays like those of `get_weights`. If any is wrong, nothing changes."""
        parameters = self._weights()
        given = [validation.numeric_array(f"arrays[{i}]", np.asarray(a)[None])[0] for i, a in enumerate(arrays)]
        shapes, expected = [array.shape for array in given], [each.value.shape for each in parameters]
        if shapes != expected:
            raise ValueError(
                f"The model's weights have shapes {expected}, but the arrays have {shapes}. "
                "Dense is (inputs, units) and Conv2D is (kh, kw, channels, filters)."
            )
        for i, array in enumerate(given):
            validation.finite_range(f"arrays[{i}]", np.atleast_1d(array), self.dtype)
        for parameter, array in zip(parameters, [array.copy() for array in given], strict=True):
            parameter.write(array)
        for layer in self.walk():
            layer.weights_were_set()

    def summary(self) -> None:
        """Print each layer with its output shape and its number of parameters."""
        print(summary.as_text(summary.table(self, self.input_shape)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for [`load`][minidl.load]. If that fails, an earlier file there stays whole."""
        from minidl import saving

        saving.save(self, path)

    def copy(self) -> Sequential:
        """An independent model with the same weights, optimizer state and random state."""
        twin = copy.deepcopy(self)
        vars(twin).pop("_is_slice", None)
        return twin

    def build_for(self, input_shape: Shape) -> None:
        """Build the layers for rows of this shape. If they do not fit it, none is left half built."""
        with building.undone_on_error(self):
            if self.input_shape is None:
                self.prepare(input_shape, self.rng, self.dtype)
                self.note_scales()

    def prepare(self, input_shape: Shape, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Shape:
        shape = super().prepare(input_shape, rng, dtype)
        vars(self)["input_shape"] = input_shape if self.input_shape is None else self.input_shape
        return shape

    def saved_settings(self) -> dict[str, Any]:
        if type(self).__init__ is not Sequential.__init__:
            return self.settings()
        later = ("input_shape", "dtype", "loss", "optimizer")  # a model file sets these once the layers exist
        return {name: value for name, value in self.settings().items() if name not in later}

    def _weights(self) -> list[Parameter]:
        if not all(layer.built for layer in self.layers):
            raise ValueError("The model has no weights yet. Give it input_shape=, or call fit or predict first.")
        return [parameter for parameter in self.state() if parameter.is_weight]

    def _training_data(self, x: Any, y: Any, sample_weight: Any, loss: Loss, seen: Seen) -> Data:
        if seen.x_range is None and not self._is_slice:
            reuse.check_not_trained_as_another(self)
        data = intake.examples(self, x, y, sample_weight, loss, seen)
        intake.check_fit_to_learn(self, data, seen)
        return data

    def _required(self, name: str, given: Any, kind: type) -> Any:
        value = getattr(self, name) if given is None else given
        if value is None:
            example = {"loss": "CrossEntropy()", "optimizer": "Adam()"}[name]
            raise ValueError(f"The model has no {name}. Pass one to Sequential or fit, such as {name}={example}.")
        return instance(name, value, kind)

    def _figures(
        self, data: Data, rows: np.ndarray | None, loss: Loss, wanted: scoring.Metrics, batch_size: int | None = None
    ) -> dict[str, float]:
        with np.errstate(all="ignore"):  # a loss that overflows is reported as such
            results = self.runners.inference(self, data, loss, bool(wanted)).infer(data, rows, batch_size)
        return scoring.figures(data, slice(None) if rows is None else rows, results, loss, wanted)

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
        vars(part).update(layers=self.layers[index], _is_slice=True)
        start, _, step = index.indices(len(self))
        if self.input_shape is not None and step == 1:
            part.prepare(Chain(self.layers[:start]).output_shape(self.input_shape), part.rng, part.dtype)
        part.seen = self.seen.of_inputs() if start == 0 else Seen(split=self.seen.split)
        return part

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.layers)})"

    def _repr_html_(self) -> str:
        return html_table(summary.table(self, self.input_shape))
