import runpy
import sys

import numpy as np
import pytest
from fixtures.memory import traced

pytest.importorskip("sklearn")

from scipy import sparse
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks
from threadpoolctl import threadpool_limits

import minidl.sklearn
from minidl import BatchNorm, Dense, Dropout, Embedding, Flatten, Sequential, Tanh
from minidl.sklearn import Classifier, Regressor

WINE = datasets.load_wine(return_X_y=True)  # its columns range from tenths to thousands
FOLDS = KFold(3, shuffle=True, random_state=0)


@pytest.mark.slow
@parametrize_with_checks([Classifier(), Regressor()])
def test_the_defaults_pass_every_check_of_check_estimator(estimator, check):
    check(estimator)


@parametrize_with_checks([Classifier(16, epochs=10, lr=0.1), Regressor(16, epochs=10, lr=0.1)])
def test_a_small_network_passes_them_too(estimator, check):
    check(estimator)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_dataframe_columns_are_checked(kind):
    pytest.importorskip("pandas")
    check_dataframe_column_names_consistency(kind.__name__, kind())


@pytest.mark.parametrize(
    ("kind", "data", "least"),
    [
        (Classifier, WINE, 0.95),
        pytest.param(Classifier, datasets.load_breast_cancer(return_X_y=True), 0.95, marks=pytest.mark.slow),
        (Regressor, datasets.load_diabetes(return_X_y=True, scaled=False), 0.4),
        pytest.param(Regressor, datasets.make_friedman2(300, noise=30, random_state=0), 0.97, marks=pytest.mark.slow),
    ],
)
def test_the_defaults_do_well_on_unscaled_tables(kind, data, least):
    assert cross_val_score(kind(random_state=0), *data, cv=FOLDS).mean() > least


def test_labels_that_are_mostly_noise_are_not_learned_by_heart():
    x, y = datasets.make_classification(6000, 20, flip_y=0.6, random_state=0)
    ours, trees = Classifier(random_state=0), HistGradientBoostingClassifier(random_state=0)
    with threadpool_limits(1):  # on so few rows, the trees' threads would only wait for each other
        losses = [log_loss(y[3000:], each.fit(x[:3000], y[:3000]).predict_proba(x[3000:])) for each in (ours, trees)]
    assert losses[0] < min(np.log(2), 1.05 * losses[1])
    assert ours.n_iter_ < 100


def test_targets_that_are_mostly_noise_are_not_learned_by_heart():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 20))
    y = x[:, 0] + 2 * rng.normal(size=4000)  # the best R² is 0.2
    assert Regressor(random_state=0).fit(x[:2000], y[:2000]).score(x[2000:], y[2000:]) > 0.15


def test_rare_words_do_not_drown_the_telling_ones():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 2000)
    x = np.hstack([rng.random((2000, 10)) < 0.1 + 0.2 * y[:, None], rng.random((2000, 500)) < 0.004])
    estimator = Classifier(random_state=0).fit(x[:1500], y[:1500])
    assert log_loss(y[1500:], estimator.predict_proba(x[1500:])) < 0.6  # a constant guess scores 0.69


def test_an_easy_table_and_a_given_number_of_epochs_are_not_cut_short():
    assert Classifier(random_state=0).fit(*datasets.make_moons(400, noise=0.1, random_state=0)).n_iter_ == 100
    noise = datasets.make_classification(300, flip_y=1, random_state=0)
    assert Classifier(epochs=40).fit(*noise).model_.history.epochs == 40


@pytest.mark.parametrize("form", ["balanced", "dict", "series", "a fold's dict"])
def test_class_weight_goes_by_label(form):
    labels = np.array(["rare"] * 100 + ["usual"] * 900)
    weights = {"balanced": "balanced", "dict": {"rare": 9}, "a fold's dict": {"usual": 1, "rare": 9, "absent": 5}}
    weight = weights.get(form) or 1 / pytest.importorskip("pandas").Series(labels).value_counts()
    estimator = Classifier(8, class_weight=weight, epochs=30, random_state=0).fit(np.zeros((1000, 1)), labels)
    assert estimator.predict_proba([[0]])[0] == pytest.approx([0.5, 0.5], abs=0.03)


def test_balanced_classes_count_sample_weights():
    y = np.arange(80) % 2
    estimator = Classifier(class_weight="balanced", random_state=0).fit(np.zeros((80, 1)), y, 1 + 9 * y)
    assert estimator.predict_proba([[0]])[0] == pytest.approx([0.5, 0.5], abs=0.01)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_pandas_arguments_in_another_order_are_refused(kind):
    pytest.importorskip("pandas")
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    estimator = kind(epochs=1).fit(x[::-1], y[::-1])
    for method in (estimator.fit, estimator.score):
        for arguments in [(x, y[::-1]), (x, y, 1 + y[::-1])]:
            with pytest.raises(ValueError, match="different orders"):
                method(*arguments)


@pytest.mark.parametrize(("kind", "method"), [(Classifier, "predict_proba"), (Regressor, "predict")])
def test_the_saved_model_is_the_whole_function(kind, method, tmp_path, backend):
    pytest.importorskip("pandas")
    x, y = datasets.load_wine(return_X_y=True, as_frame=True)
    estimator = kind(epochs=5).fit(x, 1000 * y + 7)
    estimator.model_.save(tmp_path / "model.safetensors")
    found = minidl.load(tmp_path / "model.safetensors").predict(x[x.columns[::-1]])
    np.testing.assert_allclose(found.squeeze(), getattr(estimator, method)(x))


@pytest.mark.parametrize("form", [sparse.csr_matrix, sparse.csc_array, sparse.coo_array])
@pytest.mark.parametrize(("kind", "method"), [(Classifier, "predict_proba"), (Regressor, "predict")])
def test_sparse_rows_give_the_model_that_dense_ones_do(kind, method, form):
    rng = np.random.default_rng(0)
    x, weights = rng.poisson(0.3, (150, 8)), rng.integers(0, 8, 150)
    y = np.sign(x[:, 0] + x[:, 1])
    dense, thin = (
        getattr(kind(8, epochs=5, random_state=0).fit(rows, y, weights), method)(rows) for rows in (x, form(x))
    )
    np.testing.assert_allclose(thin, dense, atol=1e-5)


def test_sparse_rows_are_never_made_dense_whole():
    x = sparse.random_array((8000, 2000), density=0.001, dtype=np.float32, rng=0)  # 64 MB if dense
    estimator = Classifier(2, epochs=1).fit(x.tocsr()[:256], np.arange(256) % 2)  # loads the back end
    with traced() as memory:
        labels = estimator.fit(x, np.arange(8000) % 2).predict(x)
    assert labels.shape == (8000,) and memory.peak < 32_000_000


def test_units_make_no_difference():
    x, y = datasets.make_regression(60, 3, n_targets=2, random_state=0)
    plain = Regressor(random_state=0, epochs=10).fit(x, y).predict(x)
    far_x, far_y = 1.7e9 + 60 * x, 1e-6 * y + 5
    far = Regressor(random_state=0, epochs=10).fit(far_x, far_y).predict(far_x)
    np.testing.assert_allclose((far - 5) * 1e6, plain, atol=1e-3)


@pytest.mark.parametrize("names", [["b", "a", "größe"], [7, -1, 1000], [True, False, True], [3.0, 1.0, 2.0]])
def test_labels_come_back_as_they_were_given(names):
    labels = np.array(names)[WINE[1]]
    predicted = Classifier(epochs=20, random_state=0).fit(WINE[0], labels).predict(WINE[0])
    assert predicted.dtype == labels.dtype
    assert (predicted == labels).mean() > 0.98


def test_a_dataframe_with_a_constant_column_and_categorical_labels():
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"grams": [20, 25, 4000, 5000], "legs": 4, "purrs": [False, False, True, True]})
    kinds = pandas.Series(["mouse", "mouse", "cat", "cat"], dtype="category")
    assert Classifier(random_state=0).fit(table, kinds).predict(table).tolist() == kinds.tolist()


def test_weights_decide_between_rows_that_disagree_across_many_batches():
    x, y = np.zeros((600, 1)), np.arange(600) % 2
    weights = np.where(y, 3, 1)
    assert Regressor(8, epochs=30, random_state=0).fit(x, y, weights).predict([[0]])[0] == pytest.approx(0.75, abs=0.02)
    shares = Classifier(8, epochs=30, random_state=0, weight_decay=0).fit(x, y, weights).predict_proba([[0]])
    assert shares[0, 1] == pytest.approx(0.75, abs=0.02)


def test_a_row_of_weight_zero_has_no_effect_even_on_the_scaling():
    x, y = datasets.make_regression(30, 2, random_state=0)
    clean = Regressor(random_state=0).fit(x, y)
    weighted = Regressor(random_state=0).fit([*x, [1e9, 1e9]], [*y, 1e12], [1] * 30 + [0])
    np.testing.assert_allclose(weighted.predict(x), clean.predict(x), rtol=1e-6)


def test_every_fit_trains_a_fresh_copy_of_the_users_layers(backend):
    x, y = WINE[0].astype(np.float32), WINE[1]
    layers = [Dense(8), BatchNorm(), Tanh(), Dropout(0.1)]
    estimator = Classifier(layers=layers, random_state=0, epochs=20)
    first = estimator.fit(x, y).predict_proba(x)
    estimator.fit(x[:100, :4], y[:100])
    np.testing.assert_array_equal(estimator.fit(x, y).predict_proba(x), first)
    assert first.dtype == np.float32
    assert estimator.score(x, y) > 0.95
    assert not any(layer.built for layer in layers)


def test_built_layers_are_a_starting_point_and_may_be_frozen():
    body = Sequential([Dense(30), Tanh()], input_shape=13, seed=0, lr_scale=0)
    estimator = Classifier(layers=body, random_state=0).fit(*WINE)
    np.testing.assert_array_equal(estimator.model_[1:].get_weights()[0], body.get_weights()[0])
    assert estimator.score(*WINE) > 0.95


def test_unscaled_indices_reach_an_embedding():
    x = np.arange(40).reshape(-1, 1) % 10
    estimator = Classifier(layers=[Embedding(10, 4), Flatten()], scale=False, random_state=0)
    assert estimator.fit(x, x[:, 0] % 2).score(x, x[:, 0] % 2) == 1


@pytest.mark.slow
def test_a_parallel_search_over_a_pipeline_equals_a_serial_one():
    x, y = WINE[0].copy(), WINE[1]
    x[::9, 2] = np.nan
    grid = {"classifier__lr": [1e-7, 0.03], "classifier__layers": [None, [Dense(8), Tanh()]]}
    pipeline = make_pipeline(SimpleImputer(), Classifier(random_state=0, epochs=20))
    serial, parallel = (GridSearchCV(pipeline, grid, cv=FOLDS, n_jobs=jobs).fit(x, y) for jobs in (1, 2))
    np.testing.assert_array_equal(*(search.cv_results_["mean_test_score"] for search in (serial, parallel)))
    assert parallel.best_params_["classifier__lr"] == 0.03
    assert parallel.best_score_ > 0.93


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": (8, 0)}, "Each size in hidden"),
        ({"layers": [Tanh]}, r"write Tanh\(\)"),
        ({"class_weight": {"1": 2}}, r"names \['1'\], but the labels in y are \[0, 1, 2\]"),
        ({"class_weight": {1: -2}}, r"class_weight\[1\] must be"),
        ({"class_weight": [1, 2, 3]}, "dict from label to weight"),
        ({"class_weight": dict.fromkeys(range(3), 0)}, "weight of zero"),
        ({"lr": 0}, "lr must be"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 0.5}, "batch_size must be"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_estimator_unfitted(settings, message):
    estimator = Classifier(**settings)
    with pytest.raises(ValueError, match=message):
        estimator.fit(*WINE)
    with pytest.raises(NotFittedError):
        estimator.predict(WINE[0])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ImportError, match=r"pip install scikit-learn$"):
        runpy.run_path(minidl.sklearn.__file__)
