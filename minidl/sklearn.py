"""minidl's networks as scikit-learn estimators, for pipelines and searches. Needs the `sklearn` extra."""

import copy
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from minidl.layers import Dense, Layer, ReLU, Softmax, Standardize
from minidl.losses import CrossEntropy, Loss, MeanSquaredError
from minidl.optimizers import AdamW
from minidl.optimizers.schedules import OneCycle
from minidl.sequential import Sequential
from minidl.support import validation
from minidl.support.arguments import real, whole
from minidl.support.extras import require
from minidl.support.sparse import without_duplicates

require("sklearn", "scikit-learn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.preprocessing import StandardScaler  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data  # noqa: E402

__all__ = ["Classifier", "Regressor"]

_FEWEST_TO_HOLD_OUT = 100  # a fifth of fewer rows says too little about when to stop


@dataclasses.dataclass
class _Table:
    """Rows to learn from. Indexing picks some of them."""

    x: Any  # an array, or sparse rows
    y: np.ndarray
    weights: np.ndarray | None

    def __getitem__(self, rows: np.ndarray) -> _Table:
        return _Table(self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows])

    def shares(self) -> np.ndarray:
        """The rows' weights, scaled to sum to 1."""
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return weights / weights.sum()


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

    def _train(self, table: _Table, head: list[Layer], loss: Loss, dtype: np.dtype) -> Sequential:
        """A new model of the scaling, the hidden layers and `head`, trained on every row that has a weight."""
        if table.weights is not None:
            table = table[table.weights > 0]
        body = self._body()
        dtype = next((built.value.dtype for layer in body for built in layer.state()), dtype)
        layers = [*([_standardize(table, dtype)] if self.scale else []), *body, *head]
        seed = check_random_state(self.random_state).randint(2**31 - 1)

        def trained(rows: _Table, epochs: int, verbose: bool = False) -> Sequential:
            decay = 1 / self._steps(rows) if self.weight_decay is None else self.weight_decay
            optimizer = AdamW(OneCycle(real("lr", self.lr, positive=True), epochs=epochs), weight_decay=decay)
            model = Sequential(copy.deepcopy(layers), seed=seed, dtype=dtype, loss=loss, optimizer=optimizer)
            model.fit(
                rows.x, rows.y, sample_weight=rows.weights, epochs=epochs, batch_size=self.batch_size, verbose=verbose
            )
            model.optimizer = None  # its schedule is spent
            return model

        epochs = _when_to_stop(trained, table, loss, self._steps(table)) if self.epochs is None else self.epochs
        model = trained(table, epochs, self.verbose)
        if hasattr(self, "feature_names_in_"):
            model._minidl.seen = model._minidl.seen._replace(columns=self.feature_names_in_.tolist())
        self.n_iter_ = epochs
        return model

    def _body(self) -> list[Layer]:
        if self.layers is not None:
            return [Sequential(copy.deepcopy(self.layers))]
        sizes = [whole("Each size in hidden", size) for size in np.ravel(self.hidden).tolist()]
        return [layer for size in sizes for layer in (Dense(size), ReLU())]

    def _steps(self, table: _Table) -> int:
        return math.ceil(len(table.y) / whole("batch_size", self.batch_size))

    def _outputs(self, x: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "model_")
        return self.model_.predict(self._checked(x, reset=False))

    def _checked(self, x: ArrayLike, *y: ArrayLike, **options: bool) -> Any:
        """A table of floats, and `y` if it is given. Any other dtype becomes float64."""
        dtypes = (np.float64, np.float32)
        return validate_data(self, without_duplicates(x), *y, dtype=dtypes, accept_sparse="csr", **options)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


def _standardize(table: _Table, dtype: np.dtype) -> Layer:
    """A `Standardize` with the table's weighted mean and spread."""
    scaler = StandardScaler(with_mean=False).fit(table.x, sample_weight=table.weights)  # still finds the mean
    used = (table.x != 0).T @ table.shares()
    # A rare word or category has a tiny spread. Dividing by that would let it drown the other columns.
    size_when_used = np.sqrt((scaler.var_ + scaler.mean_**2) / np.where(used > 0, used, 1))
    spread = np.where((used > 0) & (used < 0.5), 2 * size_when_used, scaler.scale_)
    model = Sequential([Standardize()], input_shape=table.x.shape[1:], dtype=dtype)
    model.set_weights([scaler.mean_, spread])
    return model[0]


def _when_to_stop(trained: Callable[[_Table, int], Sequential], table: _Table, loss: Loss, steps: int) -> int:
    """Train ever longer on four fifths of the rows, and if the rest clearly suffer, return the best length so far.

    Each trial runs a whole schedule, because a model caught at a high learning rate says little about its end.
    """
    most = min(100, max(10, 5000 // steps))
    lengths = [most // part for part in (81, 27, 9, 3, 1) if most // part * steps >= 30]
    if len(table.y) < _FEWEST_TO_HOLD_OUT:
        return most
    shuffled = np.random.default_rng(0).permutation(len(table.y))
    by_target = shuffled[np.argsort(table.y[shuffled, 0], stable=True)]
    in_fifth = np.zeros(len(table.y), bool)
    in_fifth[by_target[4::5]] = True  # a fifth of each class
    rest, held = table[~in_fifth], table[in_fifth]
    shares = held.shares()
    best, lowest = most, None
    for epochs in lengths:
        losses = loss.rows(trained(rest, epochs).predict(held.x), held.y)[0]
        if lowest is None or losses @ shares < lowest @ shares:
            best, lowest = epochs, losses
        harm = losses - lowest
        standard_error = np.linalg.norm((harm - harm @ shares) * shares)
        if harm @ shares > 1.5 * standard_error:
            return best
    return most


def _checked_weights(sample_weight: ArrayLike | None, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = validation.sample_weights(sample_weight, rows)
    if not weights.any():
        raise ValueError("Every sample_weight is zero, so there is nothing to learn from.")
    return weights


def _class_weights(class_weight: Any, classes: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Each class's weight, given the total weight of its rows."""
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals.mean() / np.where(totals > 0, totals, np.inf)
    if not hasattr(class_weight, "items"):
        raise ValueError(f'class_weight must be "balanced" or a dict from label to weight, but it is {class_weight!r}.')
    given, labels = dict(class_weight.items()), classes.tolist()
    # A fold of a cross-validation may lack a class, so a spare label is a slip only if a class goes without.
    if (spare := [label for label in given if label not in labels]) and any(label not in given for label in labels):
        raise ValueError(f"class_weight names {spare}, but the labels in y are {labels}.")
    weights = np.array([real(f"class_weight[{label!r}]", given.get(label, 1)) for label in labels])
    if not weights @ totals:
        raise ValueError("class_weight leaves every row with a weight of zero, so there is nothing to learn from.")
    return weights


class Classifier(ClassifierMixin, _Network):
    """A network that tells classes apart, from a table `(n, features)` with labels of any kind.

    Every `fit` standardises the columns and trains a new model, with cross-entropy and `AdamW` on a
    `OneCycle` schedule. It computes in float32, which is faster, if `X` is float32, and otherwise in float64.
    A SciPy sparse `X` gives the model that a dense one would, but for rounding, and is never made dense whole.

    Args:
        hidden: The sizes of the hidden `Dense` layers, each followed by `ReLU`.
        layers: Layers to use instead of those. The output layer is added after them. Every `fit` trains its
            own copy, so layers that are built already are a starting point and stay as they are.
        scale: Whether to bring each column to mean 0 and variance 1. A column that is mostly zeros, as of a
            category or a word, is instead scaled so that its other values are about 0.5. Turn it off for `Embedding`.
        lr: The peak learning rate.
        weight_decay: By default 1 over the updates in an epoch, because small tables overfit more.
        epochs: By default, ever longer trials stop when a held-out fifth of the rows gets worse, and the model
            trains for the best length on all rows. The most is 5,000 updates, but from 10 to 100 epochs;
            a table of under 100 rows gets that with no trial.
        batch_size: Rows for each update.
        class_weight: `"balanced"`, or a dict or pandas Series from label to weight, in which a missing label
            has 1. It multiplies `sample_weight`.
        random_state: Drives the initial weights, shuffling and dropout, as elsewhere in scikit-learn.
        verbose: Whether to show progress.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        model_: The trained `Sequential`, from the columns as `fit` got them to those probabilities.
        n_iter_: The number of epochs that it trained for.

    Examples:
        >>> from minidl.sklearn import Classifier
        >>> grams, kinds = [[20], [25], [4000], [5000]], ["mouse", "mouse", "cat", "cat"]
        >>> Classifier(random_state=0).fit(grams, kinds).predict([[30], [4500]]).tolist()
        ['mouse', 'cat']
    """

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
        class_weight: Any = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.hidden, self.layers, self.scale = hidden, layers, scale
        self.lr, self.weight_decay, self.epochs, self.batch_size = lr, weight_decay, epochs, batch_size
        self.class_weight, self.random_state, self.verbose = class_weight, random_state, verbose

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model. `sample_weight` weighs each row in the loss and in the scaling."""
        validation.check_same_order(X=X, y=y, sample_weight=sample_weight)
        x, labels = self._checked(X, y)
        check_classification_targets(labels)
        classes, numbers = np.unique(labels, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"A classifier needs at least 2 classes, but y has 1 class: {classes.tolist()}.")
        weights = _checked_weights(sample_weight, x.shape[0])
        if self.class_weight is not None:
            weights = np.ones(x.shape[0]) if weights is None else weights
            weights = weights * _class_weights(self.class_weight, classes, np.bincount(numbers, weights))[numbers]
        table, head = _Table(x, numbers[:, None], weights), [Dense(len(classes)), Softmax()]
        self.model_, self.classes_ = self._train(table, head, CrossEntropy(), x.dtype), classes
        return self

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Each class's probability, `(n, classes)`."""
        return self._outputs(X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The likeliest label of each row, `(n,)`."""
        likeliest = self._outputs(X).argmax(axis=1)
        return self.classes_[likeliest]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of rows that are labelled rightly."""
        validation.check_same_order(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)


class Regressor(RegressorMixin, _Network):
    """A network that predicts numbers, `(n,)` or `(n, targets)`, from a table `(n, features)`.

    It has the settings of [`Classifier`][minidl.sklearn.Classifier], but for `class_weight`. It minimises the
    squared error of standardised targets, so their units do not matter.

    Attributes:
        model_: The trained `Sequential`, from the columns to `(n, targets)`, both in the units that `fit` got.
        n_iter_: The number of epochs that it trained for.

    Examples:
        >>> from minidl.sklearn import Regressor
        >>> areas = [[area] for area in range(30, 200)]
        >>> prices = [3000 * area for [area] in areas]
        >>> Regressor(random_state=0).fit(areas, prices).predict([[100]]).round(-4).tolist()
        [300000.0]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new model. `sample_weight` weighs each row in the loss and in the scaling."""
        validation.check_same_order(X=X, y=y, sample_weight=sample_weight)
        x, targets = self._checked(X, y, multi_output=True, y_numeric=True)
        weights = _checked_weights(sample_weight, x.shape[0])
        columns = targets.astype(np.float64).reshape(x.shape[0], -1)
        scaler = StandardScaler().fit(columns, sample_weight=weights)
        head = Dense(columns.shape[1], weight_init="zeros")  # starts by predicting the mean
        table = _Table(x, (columns - scaler.mean_) / scaler.scale_, weights)
        needs_digits = (abs(scaler.mean_) > 1e3 * scaler.scale_).any()
        model = self._train(table, [head], MeanSquaredError(), columns.dtype if needs_digits else x.dtype)
        *others, slopes, bias = model.get_weights()
        model.set_weights([*others, slopes * scaler.scale_, bias * scaler.scale_ + scaler.mean_])
        self.model_, self._target_shape = model, targets.shape[1:]
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The predicted targets, in the units and shape that `fit` was given."""
        return self._outputs(X).astype(np.float64).reshape(-1, *self._target_shape)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², the share of the targets' variance that is explained."""
        validation.check_same_order(X=X, y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
