"""The contestants. Each module's trainer is made from `(workload, x, y)` and has `epoch` and `predict`."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from typing import Any


@dataclass(frozen=True)
class Framework:
    label: str
    module: str
    packages: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    trainer: str = "Trainer"

    @property
    def installed(self) -> bool:
        return all(find_spec(package) for package in self.packages)

    def load(self) -> Any:
        """Import the framework into this process and return its trainer class."""
        os.environ.update(self.environment)
        return getattr(import_module(f"frameworks.{self.module}"), self.trainer)


FAST, NUMPY, TORCH, ONNX = "minidl-numba", "minidl-numpy", "torch", "onnxruntime"
MINIDL = (FAST, NUMPY)
JAX = ("jax", "jax-scan")
JAX_ON_CPU = {"JAX_PLATFORMS": "cpu"}

FRAMEWORKS = {
    FAST: Framework("minidl fast", "with_minidl", ("numba",), {"MINIDL_BACKEND": "numba"}),
    NUMPY: Framework("minidl NumPy", "with_minidl", (), {"MINIDL_BACKEND": "numpy"}),
    TORCH: Framework("PyTorch", "with_torch", ("torch",)),
    "jax": Framework("JAX jit", "with_jax", ("jax",), JAX_ON_CPU),
    "jax-scan": Framework("JAX scan", "with_jax", ("jax",), JAX_ON_CPU, trainer="ScanTrainer"),
    "keras": Framework("Keras on JAX", "with_keras", ("keras", "jax"), {"KERAS_BACKEND": "jax", **JAX_ON_CPU}),
    "sklearn": Framework("scikit-learn", "with_sklearn", ("sklearn",)),
    ONNX: Framework("ONNX Runtime", "with_onnxruntime", ("onnx", "onnxruntime"), {"MINIDL_BACKEND": "numpy"}),
}


class Unsupported(Exception):
    """The framework cannot express this workload, or is of no use for it."""
