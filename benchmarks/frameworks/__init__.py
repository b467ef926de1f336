"""The contestants. Each module's trainers are made from `(workload, x, y)`, and have the methods that are timed."""

import os
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


@dataclass(frozen=True)
class Framework:
    label: str
    module: str
    packages: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)
    trainers: tuple[str, ...] = ("Trainer",)

    @property
    def installed(self) -> bool:
        return all(find_spec(package) for package in self.packages)

    def load(self) -> ModuleType:
        os.environ.update(self.environment)
        return import_module(f"frameworks.{self.module}")

    def trainer_for(self, method: str = "epoch") -> type:
        """Import the framework into this process, and return the class that has this method."""
        module = self.load()
        for name in self.trainers:
            if hasattr(trainer := getattr(module, name), method):
                return trainer
        raise Unsupported(f"{self.label} has no {method}")


FAST, NUMPY, TORCH, ONNX = "minidl-numba", "minidl-numpy", "torch", "onnxruntime"
MINIDL = (FAST, NUMPY)
JAX = ("jax", "jax-scan")
JAX_ON_CPU = {"JAX_PLATFORMS": "cpu"}
TRAINERS = ("Trainer", "Rivals")

FRAMEWORKS = {
    FAST: Framework("minidl fast", "with_minidl", ("numba",), {"MINIDL_BACKEND": "numba"}, (*TRAINERS, "Writer")),
    NUMPY: Framework("minidl NumPy", "with_minidl", (), {"MINIDL_BACKEND": "numpy"}, (*TRAINERS, "Writer")),
    TORCH: Framework("PyTorch", "with_torch", ("torch",), trainers=TRAINERS),
    "jax": Framework("JAX jit", "with_jax", ("jax",), JAX_ON_CPU, (*TRAINERS, "PaddingTrainer")),
    "jax-scan": Framework("JAX scan", "with_jax", ("jax",), JAX_ON_CPU, ("ScanTrainer",)),
    "keras": Framework("Keras on JAX", "with_keras", ("keras", "jax"), {"KERAS_BACKEND": "jax", **JAX_ON_CPU}),
    "sklearn": Framework("scikit-learn", "with_sklearn", ("sklearn",)),
    "transformers": Framework("transformers", "with_transformers", ("transformers", "torch"), trainers=("Writer",)),
    ONNX: Framework("ONNX Runtime", "with_onnxruntime", ("onnx", "onnxruntime"), {"MINIDL_BACKEND": "numpy"}),
}


class Unsupported(Exception):
    """The framework cannot express this workload, or is of no use for it."""
