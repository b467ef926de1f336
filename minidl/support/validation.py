"""Checks on users' arrays. They run once at the door, never per step, and copy nothing large."""

import contextlib
import itertools
import numbers
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from minidl.support.sparse import SparseRows, is_sparse
from minidl.support.threads import for_each

Range = tuple[float, float]
BLOCK_VALUES = 1 << 17  # few enough to stay in cache between two passes
SHARED_VALUES = 1 << 21  # fewer are read sooner than another thread wakes
_ADDED_DTYPE = 2  # `isbuiltin` of a dtype from another package, such as bfloat16 from ml_dtypes
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


def column_names(table: Any) -> list[str] | None:
    """A DataFrame's column names, or None for anything else."""
    return [str(name) for name in table.columns] if hasattr(table, "columns") else None


def _is_labelled(values: Any) -> bool:
    return hasattr(values, "iloc")


def labelled(values: Any) -> dict[Any, Any] | None:
    """A dict, a Series or a table of one column as a dict by label. None for what goes by position."""
    if _is_labelled(values):
        values = values.iloc[:, 0] if values.shape[1:] == (1,) else values
        if values.ndim > 1 or not values.index.is_unique:
            raise ValueError(f"Expected one value for each label, but the labels are {list(values.index)}.")
    return dict(values.items()) if hasattr(values, "items") else None


def check_same_order(**arguments: Any) -> None:
    """Refuse pandas objects that label the same rows but list them in different orders."""
    indexes = [(name, values.index) for name, values in arguments.items() if _is_labelled(values)]
    for (first, wanted), (name, index) in itertools.combinations(indexes, 2):
        if len(index) == len(wanted) and not index.equals(wanted) and set(index) == set(wanted):
            raise ValueError(
                f"{first} and {name} label the same rows but list them in different orders. To match them by "
                f"label, pass {name}.loc[{first}.index]. To match them by position, pass {name}.to_numpy()."
            )


def _cell(name: str, position: Sequence[int], source: Any) -> str:
    """A place in an array, with the labels that its row and column have in `source`."""
    axes = zip(("row", "column"), source.axes if _is_labelled(source) else (), position, strict=False)
    labels = ", ".join(f"{kind} {axis[[i]].tolist()[0]!r}" for kind, axis, i in axes)
    return f"{name}{list(position)}" + (f" ({labels})" if labels else "")


def _not_numbers(name: str, array: np.ndarray, source: Any) -> ValueError:
    """Blames the first cell that is no number even as text, since one such turns its whole column into text."""
    found = None
    for position, item in np.ndenumerate(array):
        if not isinstance(item, numbers.Real | np.bool_) and str(item) not in ("None", "<NA>"):
            found = found or position
            try:
                float(str(item))
            except ValueError:
                found = position
                break
    if found and isinstance(array[found], Mapping):
        return ValueError(f"{name} must hold numbers, but it holds dicts. To make a table, use pd.DataFrame({name}).")
    what = f"{_cell(name, found, source)} is {str(array[found])!r}" if found else f"it holds {array.dtype}"
    return ValueError(
        f"{name} must hold real numbers, but {what}. Correct it, or convert its column to numbers. "
        "To number text labels or categories, use np.unique(labels, return_inverse=True)."
    )


def in_order(name: str, values: Any, columns: list[str] | None) -> Any:
    """A DataFrame with just these columns, in this order. Anything else is left as it is."""
    given = None if type(values) is np.ndarray else column_names(values)
    if given is not None and columns is not None and given != columns:
        if missing := [column for column in columns if column not in given]:
            raise ValueError(f"{name} lacks the columns {missing} that the model was trained with; it has {given}.")
        if len(set(given)) < len(given) or len(set(columns)) < len(columns):
            raise ValueError(f"{name} cannot be matched by name, because column names repeat: {given}.")
        values = values[[values.columns[given.index(column)] for column in columns]]
    return values


def numeric_array(name: str, values: Any) -> np.ndarray:
    """`values` as an array of numbers with at least one row. Only `x` may be sparse, and then it stays so."""
    array = values if type(values) is np.ndarray else _converted(name, values)
    if array.dtype == object and not any(isinstance(item, str | bytes) for item in array.flat):
        # Such as a DataFrame that mixes booleans and numbers, or has pandas.NA in it.
        with contextlib.suppress(TypeError, ValueError):
            array = np.where(values.isna() if hasattr(values, "isna") else False, np.nan, array).astype(float)
    if array.dtype == object and array.size and np.ndim(array.flat[0]):
        return numeric_array(name, array.tolist())  # such as a Series of lists
    if array.dtype.isbuiltin == _ADDED_DTYPE and np.can_cast(array.dtype, np.float32):
        array = array.astype(np.float32)
    if array.ndim == 0 or len(array) == 0:
        raise ValueError(f"{name} has no rows: its shape is {array.shape}.")
    if array.size == 0:
        advice = " If it is from a file, check the separator, as in read_csv(sep=';')." if _is_labelled(values) else ""
        raise ValueError(f"{name} has rows but no columns: its shape is {array.shape}.{advice}")
    if array.dtype.kind not in "biuf":
        raise _not_numbers(name, array, values)
    return array


def _converted(name: str, values: Any) -> np.ndarray:
    """An array of any dtype, from what is not a plain one."""
    if is_sparse(values):
        if not (name == "x" or name.startswith("x[")) or values.dtype.kind not in "biuf":
            raise ValueError(f"{name} cannot be {values!r}. Only x may be sparse, with real numbers: use toarray().")
        return cast(np.ndarray, SparseRows(values))
    if isinstance(values, Mapping):
        by_class = "To weigh classes, use CrossEntropy(class_weight=)."
        advice = by_class if name == "sample_weight" else f"Pass one of its values, or pd.DataFrame({name})."
        raise ValueError(f"{name} must be an array, but it is a dict with the keys {list(values)[:9]}. {advice}")
    if isinstance(values, np.ndarray) and hasattr(values, "mask"):
        return np.ma.filled(values.astype(float), np.nan)
    try:
        array = np.asarray(_without_tensors(values))
    except TypeError as error:
        raise ValueError(f"{name} is a {type(values).__name__} that NumPy cannot read: {error}") from None
    except ValueError as error:
        raise ValueError(
            f"{name} must be an array of numbers with no gaps, in rows of one length. Pad shorter sequences with "
            f"Embedding's padding= index, or pass batches that each have one length. ({error})"
        ) from None
    if array.ndim == 0 and array.dtype.kind in "OSU":
        raise ValueError(f"{name} must be an array, but it is the {type(values).__name__} {values!r:.80}.")
    return array


def _without_tensors(values: Any) -> Any:
    """With arrays for PyTorch's tensors, which NumPy cannot read if they need a gradient or hold bfloat16."""
    torch = sys.modules.get("torch")
    if torch and isinstance(values, torch.Tensor):
        is_foreign = values.is_floating_point() and values.dtype not in (torch.float16, torch.float32, torch.float64)
        return (values.float() if is_foreign else values).numpy(force=True)
    if torch and isinstance(values, list | tuple) and values and not isinstance(values[0], numbers.Number):
        return [_without_tensors(each) for each in values]
    return values


def blocks(array: np.ndarray, values: int = BLOCK_VALUES) -> Iterator[slice]:
    """Runs of rows that are small enough to work on, however large the array."""
    step = max(1, values * len(array) // array.size)
    return (slice(start, start + step) for start in range(0, len(array), step))


def all_finite(array: np.ndarray) -> bool:
    """Whether it has no NaN and no infinity."""
    return bool(np.count_nonzero(np.isfinite(array)) == array.size)  # on small arrays, quicker than all()


def finite_range(name: str, array: np.ndarray, dtype: DTypeLike = np.float64, source: Any = None) -> Range:
    """The least and the greatest value, provided that all are finite in `dtype`. `source` may label them."""
    limit = _LARGEST_FLOAT32 if dtype == np.float32 else sys.float_info.max
    if isinstance(array, SparseRows):
        stored = array.matrix.data
        for index in np.flatnonzero(~(np.abs(stored, dtype=np.float64) <= limit))[:1]:
            raise _not_finite(_cell(name, array.position(index), None), stored[index], dtype)
        return float(stored.min(initial=0)), float(stored.max(initial=0))
    if array.size <= BLOCK_VALUES:
        low, high = float(array.item(array.argmin())), float(array.item(array.argmax()))  # quicker than min()
    else:
        low, high = _range_in_pieces(array.T if array.flags.f_contiguous else array)  # in memory order
    if not -limit <= low <= high <= limit:
        for rows in blocks(array):
            for row, *rest in np.argwhere(~(np.abs(array[rows], dtype=np.float64) <= limit))[:1].tolist():
                position = (rows.start + row, *rest)
                raise _not_finite(_cell(name, position, source), array[position], dtype)
    return low, high


def _range_in_pieces(array: np.ndarray) -> Range:
    """The range of a large array, which is read from memory only once."""
    pieces = [array[rows] for rows in blocks(array, 2 * BLOCK_VALUES)]
    ends = np.zeros((len(pieces), 2))
    ends[0] = pieces[0].min(), pieces[0].max()
    # Pixels and counts start at 0, and then their bits tell in one pass what else takes two. As a whole number,
    # any float that is negative or NaN is greater than infinity.
    bits = np.dtype(f"u{array.itemsize}") if ends[0, 0] == 0 and array.dtype in (np.float32, np.float64) else None

    def measure(index: int) -> None:
        piece = pieces[index + 1]
        if bits and 0 < (high := piece.view(bits).max().view(array.dtype)) < np.inf:
            ends[index + 1] = 0, high
        else:
            ends[index + 1] = piece.min(), piece.max()

    for_each(measure, range(len(pieces) - 1), is_shared=array.size > SHARED_VALUES)
    return float(ends.min()), float(ends.max())


def _not_finite(place: str, value: Any, dtype: DTypeLike) -> ValueError:
    return ValueError(
        f"{place} is {value}, but every value must be finite in {np.dtype(dtype)}: no NaN or infinity. "
        "Drop such rows, or fill them in."
    )


def check_same_length(name: str, array: np.ndarray, rows: int) -> None:
    """Refuse an array that does not have one entry for each row of `x`."""
    if len(array) != rows:
        raise ValueError(
            f"x has {rows} rows but {name} has {len(array)}; they must match. (For one sample, pass x[None].)"
        )


def sample_weights(values: Any, rows: int, by_position: bool = False) -> np.ndarray:
    """In float64, one weight for each row or, if they may be `by_position`, perhaps more."""
    weights = numeric_array("sample_weight", values)
    check_same_length("sample_weight", weights, rows)
    if weights.size != rows and not by_position:
        raise ValueError(f"sample_weight must have one number a row, but its shape is {weights.shape}.")
    while weights.ndim > 1 and weights.shape[-1] == 1:
        weights = weights[..., 0]
    if finite_range("sample_weight", weights, source=values)[0] < 0:
        first = np.argwhere(weights < 0)[0].tolist()
        raise ValueError(
            f"Weights cannot be negative, but {_cell('sample_weight', first, values)} is {weights[*first]}."
        )
    return weights.astype(np.float64)
