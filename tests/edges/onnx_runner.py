"""Runs an exported file: in ONNX Runtime, or on a Python that it has no build for, in ONNX's reference evaluator."""

from importlib.util import find_spec

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.ops import op_gru, op_lstm, op_max_pool, op_rnn


def run(path, x):
    """The file's output for the batch `x`."""
    return run_named(path, {"x": x})["y"]


def run_named(path, inputs):
    """The file's outputs, by name, for these inputs."""
    names = [output.name for output in onnx.load(path).graph.output]
    outputs = (_in_runtime if find_spec("onnxruntime") else _in_reference)(path, inputs)
    return dict(zip(names, outputs, strict=True))


def _in_runtime(path, inputs):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # more would spin while they wait
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run(None, inputs)


def run_in_reference(path, x):
    return _in_reference(path, {"x": x})[0]


def _in_reference(path, inputs):
    for name, (dtype, shape) in declared_inputs(path).items():  # a runtime holds to these, and the evaluator does not
        x = inputs[name]
        assert x.dtype == dtype, f"The file takes {dtype}, not {x.dtype}."
        assert all(isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, x.shape, strict=True))
    with np.errstate(all="ignore"):  # its Sigmoid computes both of its branches
        return ReferenceEvaluator(onnx.load(path), new_ops=[RNN, GRU, LSTM, MaxPool]).run(None, inputs)


def declared_input(path):
    return declared_inputs(path)["x"]


def declared_inputs(path):
    """Each input's dtype and shape, in which a free axis is a name."""
    tensors = {each.name: each.type.tensor_type for each in onnx.load(path).graph.input}
    return {
        name: (
            onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type),
            [axis.dim_param or axis.dim_value for axis in tensor.shape.dim],
        )
        for name, tensor in tensors.items()
    }


def metadata(path):
    return {entry.key: entry.value for entry in onnx.load(path).metadata_props}


class RowsEndAtTheirLengths:
    """The evaluator's recurrent operators ignore `sequence_lens`, so each row is cut to its length and run alone."""

    def _run(self, x, weights, recurrent_weights, bias, sequence_lens=None, *state, **attributes):
        if sequence_lens is None:
            return super()._run(x, weights, recurrent_weights, bias, None, *state, **attributes)
        (steps, rows, _), units = x.shape, attributes["hidden_size"]
        every, lasts = np.zeros((steps, 1, rows, units), x.dtype), np.zeros((2, 1, rows, units), x.dtype)
        for row, length in enumerate(sequence_lens):
            given = x[:length, [row]], weights, recurrent_weights, bias, None, *[each[:, [row]] for each in state]
            every[:length, :, [row]], *last = super()._run(*given, **attributes)
            lasts[: len(last), :, [row]] = last
        return every, *lasts[: len(last)]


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
