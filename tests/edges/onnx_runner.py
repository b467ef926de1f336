"""Runs an exported file: in ONNX Runtime, or on a Python that it has no build for, in ONNX's reference evaluator."""

from importlib.util import find_spec

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_gru, op_lstm, op_max_pool, op_rnn


def run(path, x):
    """The file's output for the batch `x`."""
    return (run_in_runtime if find_spec("onnxruntime") else run_in_reference)(path, x)


def run_in_runtime(path, x):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin while they wait
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return session.run(["y"], {"x": x})[0]


def run_in_reference(path, x):
    dtype, shape = declared_input(path)  # a runtime holds its input to these, and the evaluator does not
    assert x.dtype == dtype, f"The file takes {dtype}, not {x.dtype}."
    assert all(isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, x.shape, strict=True))
    with np.errstate(all="ignore"):  # its Sigmoid computes both of its branches
        return ReferenceEvaluator(onnx.load(path), new_ops=[RNN, GRU, LSTM, MaxPool]).run(["y"], {"x": x})[0]


def declared_input(path):
    """The input's dtype and shape, in which a free axis is a name."""
    tensor = onnx.load(path).graph.input[0].type.tensor_type
    shape = [axis.dim_param or axis.dim_value for axis in tensor.shape.dim]
    return onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


class RowsEndAtTheirLengths:
    """The evaluator's recurrent operators ignore `sequence_lens`, so each row is cut to its length and run alone."""

    def _run(self, x, weights, recurrent_weights, bias, sequence_lens=None, **attributes):
        if sequence_lens is None:
            return super()._run(x, weights, recurrent_weights, bias, **attributes)
        (steps, rows, _), units = x.shape, attributes["hidden_size"]
        every, last = np.zeros((steps, 1, rows, units), x.dtype), np.zeros((1, rows, units), x.dtype)
        for row, length in enumerate(sequence_lens):
            outputs = super()._run(x[:length, [row]], weights, recurrent_weights, bias, **attributes)
            every[:length, :, [row]], last[:, [row]] = outputs
        return every, last


# The evaluator finds an operator by its class's name.
class RNN(RowsEndAtTheirLengths, op_rnn.RNN_14):
    pass


class GRU(RowsEndAtTheirLengths, op_gru.GRU):
    pass


class LSTM(RowsEndAtTheirLengths, op_lstm.LSTM):
    pass


class MaxPool(op_max_pool.MaxPool):
    """The evaluator's shortcut for a stride of 1 misreads `pads`, so this always takes its general route."""

    _run = op_max_pool.MaxPool._max_pool
