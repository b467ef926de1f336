"""Convolutions of 3 x 3 by Winograd's method, which takes 16 multiplications for a square of four outputs, not 36.

With the matrices below, a square is `A (G kernel G' * B patch B') A'`, where the patch is the 4 x 4 inputs under it.
Over all patches and channels, each of the 16 terms is a matrix product. An output still depends on its window alone.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from minidl.fast.kernels.compiling import LANES
from minidl.fast.trace.symbols import Symbol
from minidl.support.arguments import Pair, Shape

A = np.array([[1, 1, 1, 0], [0, 1, -1, 1]])
B = np.array([[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, -1, 0, 1]])
G = np.array([[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]]) / 2
TO_TERMS = np.kron(G, G)  # `G kernel G'`, for a kernel that is listed row by row
BY_QUARTER = 0, 1, 4, 5, 2, 3, 6, 7, 8, 9, 12, 13, 10, 11, 14, 15  # patches overlap, but not the same quarter of each
IN_EVERY_OUTPUT = 5  # the term that A adds to all four, and so the one for the bias
CHUNK_VALUES, FEWEST_SQUARES = 6144, 64  # in one term: 16 should fit the cache, and each be worth reading its weights


def _squares(image_shape: Shape) -> Pair:
    return (image_shape[1] - 1) // 2, (image_shape[2] - 1) // 2


def is_quicker(image_shape: Shape, kernel_shape: Shape, stride: Pair) -> bool:
    """Whether it saves a good share of the cycles."""
    (n, height, width, channels), filters = image_shape, kernel_shape[3]
    ins, outs = -(-channels // LANES), -(-filters // LANES)
    direct = n * (height - 2) * (width - 2) * 9 * channels * outs / 2
    terms = n * math.prod(_squares(image_shape)) * (8.5 * channels * outs + 40 * (ins + outs)) + 200 * channels * outs
    return (kernel_shape[:2], stride) == ((3, 3), (1, 1)) and terms + 20_000 < 0.8 * direct


def _signed_sum(signs: np.ndarray, terms: list[Any]) -> Any:
    added, taken = ([term for sign, term in zip(signs, terms, strict=True) if sign == each] for each in (1, -1))
    return functools.reduce(np.subtract, taken, functools.reduce(np.add, added))


def _between(matrix: np.ndarray, square: list[Any]) -> list[Any]:
    """`matrix @ square @ matrix.T`, for a square whose entries are arrays, listed row by row."""
    side = matrix.shape[1]
    for _ in range(2):
        square = [_signed_sum(signs, square[i : i + side]) for signs in matrix for i in range(0, len(square), side)]
    return square


def _places(images: Any, side: int, squares: Pair) -> list[Any]:
    """For each place in a square of this side, a view of its values in all the squares."""
    corners = itertools.product(range(side), repeat=2)
    return [images[:, i : i + 2 * squares[0] - 1 : 2, j : j + 2 * squares[1] - 1 : 2] for i, j in corners]


def _terms(matrix: np.ndarray, images: Any, squares: Pair) -> list[Any]:
    """The 16 matrices that these images give, with a row for each square."""
    side = matrix.shape[1]
    missing = [(0, 2 * count + side - 2 - size) for count, size in zip(squares, images.shape[1:], strict=False)]
    whole = np.pad(images, [(0, 0), *missing, (0, 0)]) if np.any(missing) else images
    return [term.plain().reshape(-1, images.shape[3]) for term in _between(matrix, _places(whole, side, squares))]


def _room_for(images: Any, side: int, squares: Pair) -> Any:
    """Where to put squares of this side: in these images or, if the last ones would stick out, in larger ones."""
    shape = len(images), *(2 * count + side - 2 for count in squares), images.shape[3]
    return images if shape == images.shape else images.tape.new(shape)


def _forward(x: Any, y: Any, weights: Any, bias: Any) -> None:
    squares = _squares(x.shape)
    terms = [term @ weights[i] + (bias if i == IN_EVERY_OUTPUT else 0) for i, term in enumerate(_terms(B, x, squares))]
    whole = _room_for(y, 2, squares)
    values = _between(A, [term.reshape(len(y), *squares, -1) for term in terms])
    for place, value in zip(_places(whole, 2, squares), values, strict=True):
        place[...] = value
    y[...] = whole[:, : y.shape[1], : y.shape[2]]


def _backward(x_grad: Any, grad: Any, transposed_weights: Any) -> None:
    squares = _squares(x_grad.shape)
    terms = [*map(np.matmul, _terms(A.T, grad, squares), transposed_weights, strict=True)]
    whole = _room_for(x_grad, 4, squares)
    whole[...] = 0
    values = _between(B.T, [term.reshape(len(grad), *squares, -1) for term in terms])
    places = _places(whole, 4, squares)
    for i in BY_QUARTER:
        np.add(places[i], values[i], out=places[i])
    x_grad[...] = whole[:, : x_grad.shape[1], : x_grad.shape[2]]


def _learn(x: Any, grad: Any, totals: Any) -> None:
    squares = _squares(x.shape)
    for total, left, right in zip(totals, _terms(B, x, squares), _terms(A.T, grad, squares), strict=True):
        total += left.T @ right


def _weights(kernel: Any) -> Any:
    return (TO_TERMS @ kernel.reshape(9, -1)).reshape(16, *kernel.shape[2:])


def _chunk_size(image_shape: Shape, filters: int) -> int:
    squares = max(CHUNK_VALUES / max(image_shape[3], filters), FEWEST_SQUARES)
    return max(round(squares / math.prod(_squares(image_shape))), 1)


def conv2d(x: Symbol, kernel: Symbol, bias: Symbol) -> Symbol:
    y = x.tape.new((len(x), x.shape[1] - 2, x.shape[2] - 2, len(bias)))
    x.tape.in_chunks(_forward, _chunk_size(x.shape, len(bias)), [x, y], [_weights(kernel), bias])
    return y


def input_grad(grad: Symbol, kernel: Symbol, shape: Shape) -> Symbol:
    result = grad.tape.new(shape)
    grad.tape.in_chunks(_backward, _chunk_size(shape, grad.shape[3]), [result, grad], [_weights(kernel).mT.plain()])
    return result


def kernel_grad(x: Symbol, grad: Symbol) -> Symbol:
    sizes = x.shape[3], grad.shape[3]
    totals = x.tape.in_chunks(_learn, _chunk_size(x.shape, sizes[1]), [x, grad], [], total=(16, *sizes))
    return (TO_TERMS.T @ totals.reshape(16, -1)).reshape(3, 3, *sizes)
