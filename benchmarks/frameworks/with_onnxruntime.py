"""ONNX Runtime, which only predicts, on a model exported from minidl."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from workloads import Workload

from frameworks import with_minidl
from minidl.onnx import export


class Trainer:
    def __init__(self, workload: Workload, x: np.ndarray, y: np.ndarray) -> None:
        with TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            export(with_minidl.Trainer(workload, x, y).model, path)
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        self.input_name = self.session.get_inputs()[0].name

    def predict(self, x: np.ndarray) -> np.ndarray:
        return self.session.run(None, {self.input_name: x})[0]
