"""`Objective`: a loss that runs the model itself."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minidl.layers import Context, Layer, Parameter, deriving
from minidl.losses.base import Loss
from minidl.support import leaving_no_trace, trees


class Objective(Loss):
    """What to minimise, where that is more than a comparison of outputs with targets. Pass it as `loss=`.

    The model learns, and so does any `Parameter` among the objective's own attributes. Another model that it calls
    runs as in `predict`: gradients pass through it, and nothing in it changes. `rowwise` and `traceable` promise what
    they do for a layer.

    Examples:
        >>> import numpy as np
        >>> from minidl import Adam, Dense, Objective, Sequential
        >>> class Denoising(Objective):
        ...     def rows(self, model, x, y, ctx):
        ...         return ((model(x + 0.1 * ctx.normal(x.shape), ctx) - x) ** 2).mean(axis=1)
        >>> Sequential([Dense(3)]).fit(np.eye(3), loss=Denoising(), optimizer=Adam(), verbose=False).epochs
        1
    """

    def rows(self, model: Any, x: Any, y: Any, ctx: Context) -> np.ndarray:  # type: ignore[override]
        """Each row's loss, `(n,)`, from calls such as `model(x, ctx)`. `y` is None if there are no targets."""
        raise NotImplementedError(f"{type(self).__name__} needs a rows(self, model, x, y, ctx) method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{type(self).__name__} runs a model itself. Use model.evaluate(x, y, loss=objective).")


class Pursuit(Layer):
    """An objective as a layer around the model, from `(x,)` or `(x, y)` to each row's loss. Its gradient is derived."""

    stepwise = _takes_trees = _gives_outputs_to_losses = True

    def __init__(self, objective: Objective, model: Any) -> None:
        self.objective, self.model, self.dtype = objective, model, model.dtype
        self.rowwise, self.traceable = objective.rowwise, objective.traceable
        self.own_weights = frozenset(model.state())

    def forward(self, x: Any, ctx: Context) -> np.ndarray:
        def rows(arrays: Any) -> Any:
            inputs, targets = (*arrays, None)[:2]
            found = self.objective.rows(self.model, inputs, targets, ctx)
            if (shape := getattr(found, "shape", type(found))) != (count := len(trees.first(inputs)),):
                raise ValueError(
                    f"{type(self.objective).__name__}.rows must give one loss a row, {(count,)}, but gave {shape}. "
                    "Sum or average over the other axes only: minidl takes the mean over the rows itself."
                )
            return found

        ctx._pursuit = self
        return deriving.run_derived(rows, self, x, ctx, wants_gradient=False)

    def is_foreign(self, layer: Layer) -> bool:
        """Whether it has weights that the model does not."""
        parts = () if layer is self.model else layer.named_parts()
        return any(isinstance(part, Parameter) and part not in self.own_weights for _, part in parts)

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        return ctx._call.backward(ctx._call.y, grad, ctx.shares, wants_gradient=False)

    def prepare(self, input_shape: Any, rng: np.random.Generator, dtype: DTypeLike | None = None) -> Any:
        """Build the model for what the objective gives it."""
        self.built = True
        with leaving_no_trace([self.objective]):
            deriving.build_inner_layers(self, input_shape, rng)
        if not self.model.built:
            raise ValueError(
                f"{type(self.objective).__name__}.rows did not call model(x, ctx), which builds the model. "
                "If it calls only parts of the model, give the model input_shape=."
            )
        return ()

    def output_shape(self, input_shape: Any) -> Any:
        return ()

    def _why_it_ran_on_zeros(self) -> str:
        return (
            f"That was in {type(self.objective).__name__}, which minidl ran on two rows of zeros to build the model. "
            "If it needs particular rows, give the model input_shape=. Labels come as floats: index with y.astype(int)."
        )


class AsTheyAre(Loss):
    """For outputs that are each row's loss already."""

    rowwise = traceable = True

    def rows(self, outputs: np.ndarray, targets: Any) -> tuple[np.ndarray, np.ndarray]:
        return outputs, np.ones_like(outputs)
