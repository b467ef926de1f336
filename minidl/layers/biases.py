"""What the layers that take `bias=` share."""

from typing import Any

from minidl.layers.base import Layer
from minidl.layers.parameter import Parameter


class Biased(Layer):
    """A layer that keeps its argument `bias` as `has_bias`, since `bias` is the parameter, or None."""

    has_bias = True
    bias: Any = None

    def _setting(self, name: str) -> Any:
        return self.has_bias if name == "bias" and name not in self._minidl.arguments else super()._setting(name)

    def _checked(self, name: str, value: Any) -> Any:
        if name != "bias":
            return super()._checked(name, value)
        if not (self.has_bias and isinstance(value, Parameter)):
            raise ValueError(f"Whether {self!r} has a bias cannot change. Make a new layer, with bias=.")
        return value
