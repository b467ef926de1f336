"""minidl's networks as scikit-learn estimators, for pipelines and searches. Needs the `sklearn` extra."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from minidl import validation
from minidl.extras import require
from minidl.layers import Dense, Layer, ReLU, Softmax
from minidl.losses import CrossEntropy, Loss, MeanSquaredError
from minidl.optimizers import AdamW
from minidl.schedules import OneCycle
from minidl.sequential import Sequential
from minidl.settings import real, whole

require("sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_FLOATS = (np.float64, np.float32)  # anything else becomes the first


class _Network(BaseEstimator):
    """The settings and the training that both estimators share."""

    def __init__(
        self,
        hidden: Sequence[int] | int = (100,),
        *,
        layers: Sequence[Layer] | Sequential | None = None,
        scale: bool = True,
        lr: float = 0.03,
        weight_decay: float | None = None,
        epochs: int | None = None,
        batch_size: int = 128,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.hidden, self.layers, self.scale = hidden, layers, scale
        self.lr, self.weight_decay, self.epochs, self.batch_size = lr, weight_decay, epochs, batch_size
        self.random_state, self.verbose = random_state, verbose

    def _body(self) -> Sequential:
        if self.layers is not None:
            return Sequential(copy.deepcopy(self.layers))
        sizes = [whole("Each size in hidden", size) for size in np.ravel(self.hidden).tolist()]
        return Sequential([layer for size in sizes for layer in (Dense(size), ReLU())])

    def _train(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, head: list[Layer], loss: Loss) -> None:
        if weights is not None:
            x, y, weights = x[weights > 0], y[weights > 0], weights[weights > 0]
        steps_per_epoch = math.ceil(len(x) / whole("batch_size", self.batch_size))
        epochs = min(100, max(10, 5000 // steps_per_epoch)) if self.epochs is None else self.epochs
        schedule = OneCycle(real("lr", self.lr, positive=True), epochs=epochs)
        decay = 1 / steps_per_epoch if self.weight_decay is None else self.weight_decay
        scaler = StandardScaler(with_mean=self.scale, with_std=self.scale).fit(x, sample_weight=weights)
        body = self._body()
        model = Sequential(
            [*([body] if self.layers is not None else body), *head],
            seed=check_random_state(self.random_state).randint(2**31 - 1),
            dtype=next((built.value.dtype for built in body.state()), x.dtype),
        )
        model.fit(
            scaler.transform(x),
            y,
            loss=loss,
            optimizer=AdamW(schedule, weight_decay=decay),
            epochs=epochs,
            batch_size=self.batch_size,
            sample_weight=weights,
            verbose=self.verbose,
        )
        self.scaler_, self.model_ = scaler, model

    def _outputs(self, x: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict(self.scaler_.transform(validate_data(self, x, dtype=_FLOATS, reset=False)))


def _checked_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = validation.sample_weights(np.asarray(sample_weight), rows)
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to learn from.")
    return weights


class Classifier(ClassifierMixin, _Network):
    """A network that tells classes apart, from a table `(n, features)` with labels of any kind.

    Every `fit` standardises the columns and trains a new model, with cross-entropy and `AdamW` on a
    `OneCycle` schedule. It computes in float32, which is faster, if `X` is float32, and otherwise in float64.

    Args:
        hidden: The sizes of the hidden `Dense` layers, each followed by `ReLU`.
        layers: Layers to use instead of those. The output layer is added after them. Every `fit` trains its
            own copy, so layers that are built already are a starting point and stay as they are.
        scale: Whether to bring each column to mean 0 and variance 1. Turn it off for `Embedding`.
        lr: The peak learning rate.
        weight_decay: By default 1 over the updates in an epoch, because small tables overfit more.
        epochs: By default as many as make 5,000 updates, but from 10 to 100.
        batch_size: Rows for each update.
        random_state: Drives the initial weights, shuffling and dropout, as elsewhere in scikit-learn.
        verbose: Whether to show progress.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        scaler_: The `StandardScaler` of the columns.
        model_: The trained `Sequential`, which takes what `scaler_` gives.

    Examples:
        >>> from minidl.sklearn import Classifier
        >>> grams, kinds = [[20], [25], [4000], [5000]], ["mouse", "mouse", "cat", "cat"]
        >>> Classifier(random_state=0).fit(grams, kinds).predict([[30], [4500]]).tolist()
        ['mouse', 'cat']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model. `sample_weight` weighs each row in the loss and in the scaling."""
        x, labels = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"A classifier needs at least 2 classes, but y has 1 class: {classes.tolist()}.")
        weights = _checked_weights(sample_weight, len(x))
        self._train(x, numbers, weights, [Dense(len(classes)), Softmax()], CrossEntropy())
        self.classes_ = classes
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Each class's probability, `(n, classes)`."""
        return self._outputs(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label of each row, `(n,)`."""
        likeliest = self._outputs(X).argmax(axis=1)
        return self.classes_[likeliest]


class Regressor(RegressorMixin, _Network):
    """A network that predicts numbers, `(n,)` or `(n, targets)`, from a table `(n, features)`.

    It has the settings of [`Classifier`][minidl.sklearn.Classifier]. It minimises the squared error of
    standardised targets, so their units do not matter.

    Attributes:
        scaler_: The `StandardScaler` of the columns.
        target_scaler_: The `StandardScaler` of the targets.
        model_: The trained `Sequential`, from scaled columns to scaled targets.

    Examples:
        >>> from minidl.sklearn import Regressor
        >>> areas = [[area] for area in range(30, 200)]
        >>> prices = [3000 * area for [area] in areas]
        >>> Regressor(random_state=0).fit(areas, prices).predict([[100]]).round(-4).tolist()
        [300000.0]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model. `sample_weight` weighs each row in the loss and in the scaling."""
        x, targets = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        weights = _checked_weights(sample_weight, len(x))
        columns = targets.astype(np.float64).reshape(len(x), -1)
        scaler = StandardScaler().fit(columns, sample_weight=weights)
        head = Dense(columns.shape[1], weight_init="zeros")  # starts by predicting the mean
        self._train(x, np.asarray(scaler.transform(columns)), weights, [head], MeanSquaredError())
        self.target_scaler_, self._target_shape = scaler, targets.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The predicted targets, in the units and shape that `fit` was given."""
        scaled = self._outputs(X).astype(np.float64)
        return self.target_scaler_.inverse_transform(scaled).reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
