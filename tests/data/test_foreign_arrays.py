"""Other libraries' arrays count as the numbers that they hold, and what is no array is named."""

import numpy as np
import pytest

import minidl as md

X, Y, WEIGHTS = np.array([[1, 0.5], [2, -1], [0, 4]]), np.array([[1.0], [0], [-2]]), np.array([1.0, 2, 4])


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")
    model = md.Sequential([md.Dense(1)], input_shape=2, loss=md.MeanSquaredError(), optimizer=md.SGD(0.1))
    model.set_weights([[[1], [2]], [0]])
    return model


def narrow(dtype):
    return lambda array: array.astype(getattr(pytest.importorskip("ml_dtypes"), dtype))


def tensor(dtype, **options):
    def convert(array):
        torch = pytest.importorskip("torch")
        return torch.tensor(array, dtype=getattr(torch, dtype), **options)

    return convert


FORMS = {
    **{dtype: narrow(dtype) for dtype in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
    "bfloat16 rows": lambda array: list(narrow("bfloat16")(array)),
    "bfloat16 tensor": tensor("bfloat16"),
    "tensor with a gradient": tensor("float32", requires_grad=True),
    "list of such tensors": lambda array: list(tensor("bfloat16", requires_grad=True)(array)),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_they_serve_as_inputs_targets_and_weights(model, form):
    twin = model.copy()
    assert model.predict(form(X)).tolist() == [[2], [0], [8]]
    assert model.evaluate(form(X), form(Y), sample_weight=form(WEIGHTS))["loss"] == pytest.approx(401 / 7)
    model.fit(form(X), form(Y), sample_weight=form(WEIGHTS), shuffle=False, verbose=False)
    twin.fit(X, Y, sample_weight=WEIGHTS, shuffle=False, verbose=False)
    np.testing.assert_array_equal(model.predict(X), twin.predict(X))
    model.set_weights([form(Y[1:]), form(Y[0])])
    assert [each.tolist() for each in model.get_weights()] == [[[0], [-2]], [1]]


def test_a_tensor_that_cannot_be_read_says_why(model):
    with pytest.raises(ValueError, match=r"x is a Tensor that NumPy cannot read: .*to_dense"):
        model.predict(tensor("float32")(X).to_sparse())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.predict({"a": X}), r"a dict with the keys \['a'\], but the model takes a single array"),
        (lambda model: model.fit({"a": X}, Y), "x is a dict"),
        (lambda model: model.fit(X, {"a": Y}), r"targets are y\['a'\], but the loss takes y:"),
        (lambda model: model.fit(X, Y, sample_weight={0: 1, 1: 5}), r"a dict with the keys \[0, 1\].*class_weight"),
        (lambda model: model.set_weights({"w": X, "b": Y}), "no weight named 'w'"),
        (lambda model: model.predict([{"a": 1, "b": 2}]), "In batch 1 of x: x is a dict"),
        (lambda model: model.predict("rows.csv"), "it is the str 'rows.csv'"),
        (lambda model: model.fit(X, {1, 2, 3}), "it is the set"),
        (lambda model: model.predict(X[:0]), "x has no rows"),
        (lambda model: model.predict(X[:, :0]), "x has rows but no columns"),
    ],
)
def test_a_refusal_says_what_was_given(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)


def test_a_table_with_no_columns_left_says_so(model, tmp_path):
    (tmp_path / "rows.csv").write_text("a;b;y\n1;2;3\n4;5;6\n7;8;9\n")
    table = pytest.importorskip("pandas").read_csv(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match=r"x has rows but no columns.*sep=';'"):
        model.fit(table.iloc[:, :-1], Y)


def repeated(values, form="csr"):
    """The row (0, v), in which v is stored as several entries."""
    sparse, count = pytest.importorskip("scipy.sparse"), len(values)
    if form == "coo":
        return sparse.coo_array((values, ([0] * count, [1] * count)), shape=(1, 2))
    if form == "csc":
        return sparse.csc_array((values, [0] * count, [0, 0, count]), shape=(1, 2))
    return sparse.csr_array((values, [1] * count, [0, count]), shape=(1, 2))


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize(
    ("values", "cell"),
    [([True] * 3, 1), (np.uint8([200, 100]), 44), ([1.5, 2], 3.5), ([1e300, -1e300, 2], 2)],
    ids=["bool", "uint8", "float", "each too large"],
)
def test_entries_that_share_a_cell_count_as_toarray_counts_them(model, values, cell, form):
    x = repeated(np.array(values), form)
    assert x.toarray().tolist() == [[0, cell]]
    assert model.predict(x).tolist() == [[2 * cell]]
    assert len(x.data) == len(values)  # the user's matrix is as it was


def test_entries_that_overflow_only_together_are_refused(model):
    with pytest.raises(ValueError, match=r"x\[0, 1\] is 6e\+38"):
        model.predict(repeated(np.array([3e38, 3e38])))


@pytest.mark.parametrize("dtype", [bool, float])
def test_estimators_count_such_entries_alike(dtype):
    sparse, estimators = pytest.importorskip("scipy.sparse"), pytest.importorskip("minidl.sklearn")
    x = sparse.csr_array((np.ones(6, dtype), [0, 0, 0, 1, 1, 0], [0, 3, 5, 6]), shape=(3, 2))
    thin, dense = (
        estimators.Regressor(4, epochs=2, random_state=0).fit(rows, Y).predict(rows) for rows in (x, x.toarray())
    )
    np.testing.assert_allclose(thin, dense)
