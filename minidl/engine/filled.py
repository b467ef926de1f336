"""A first `Dense` on sparse rows, at the cost of their filled entries."""

import numpy as np

from minidl import ops
from minidl.layers import Context, Dense, Layer
from minidl.support import Shape


class OnEntries(Layer):
    """Stands for `dense`, and takes its rows as `SparseRows.entries` gives them."""

    rowwise = traceable = built = True

    def __init__(self, dense: Dense) -> None:
        self.dense = dense

    def forward(self, x: np.ndarray, ctx: Context) -> np.ndarray:
        ctx.rows, ctx.columns, ctx.values = (x[:, :, i].ravel() for i in range(3))
        y = np.zeros_like(x, shape=(len(x), self.dense.units))
        _add_multiples(y, ctx.rows, self.dense.weights.value, ctx.columns, ctx.values)
        return y + self.dense.bias.value if self.dense.has_bias else y

    def backward(self, grad: np.ndarray, ctx: Context) -> np.ndarray:
        _add_multiples(self.dense.weights.grad, ctx.columns, grad, ctx.rows, ctx.values)
        if self.dense.has_bias:
            self.dense.bias.grad += ops.feature_sums(grad)
        return grad

    def output_shape(self, input_shape: Shape) -> Shape:
        return (self.dense.units,)


def _add_multiples(total: np.ndarray, to: np.ndarray, table: np.ndarray, of: np.ndarray, factors: np.ndarray) -> None:
    """For each entry, `total[to] += factor * table[of]`. On arrays SciPy is many times quicker at that than NumPy."""
    if isinstance(factors, np.ndarray):
        from scipy.sparse import coo_array

        total += coo_array((factors, (to.astype(int), of.astype(int))), (len(total), len(table))) @ table
    else:
        ops.add_to_rows(total, to, factors[:, None] * ops.take_rows(table, of))
