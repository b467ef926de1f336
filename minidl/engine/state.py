"""All that training changes. Divergence, early stopping, a refused call and the model file all go back to one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.layers import Layer, Parameter
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Memory, Pack, PackSnapshot


@dataclass
class TrainingState:
    """The values of some parameters, the random generator, and the optimizer with what it remembers of them."""

    values: dict[Parameter, np.ndarray]
    generator: Mapping[str, Any]
    optimizer: Optimizer | None
    memory: dict[Parameter, Memory]
    #: The attributes of the optimizer, and of layers that are yet to be built. Users' code may set any.
    attributes: list[tuple[object, dict[str, Any]]] = field(default_factory=list)
    #: A snapshot's packed parameters, which are in neither `values` nor `memory`.
    packs: dict[Pack, PackSnapshot] = field(default_factory=dict)
    #: The arrays of which a snapshot's `values` are copies.
    originals: dict[Parameter, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, parameters: Iterable[Parameter] | None = None) -> TrainingState:
        """The state of all the model's parameters, or of these, as it is. It shares the model's arrays."""
        values = {each: each.value for each in (model.state() if parameters is None else parameters)}
        remembered = model.optimizer.memory if model.optimizer else {}
        memory = {each: remembered[each] for each in values if each in remembered}
        return cls(values, model.rng.bit_generator.state, model.optimizer, memory)

    @classmethod
    def snapshot(
        cls, model: Any, parameters: Iterable[Parameter] | None = None, unbuilt: Iterable[Layer] = ()
    ) -> TrainingState:
        """A copy of that state, which can be restored once."""
        loose, packs = dict.fromkeys(model.state() if parameters is None else parameters), {}
        for pack in model.optimizer.packs if model.optimizer else ():
            if pack.is_current() and all(map(loose.__contains__, pack.parameters)):
                packs[pack] = pack.snapshot()  # far quicker than parameter by parameter
                for parameter in pack.parameters:
                    del loose[parameter]
        state = cls.of(model, loose)
        state.packs, state.originals = packs, state.values
        state.values = {parameter: value.copy() for parameter, value in state.values.items()}
        state.memory = {parameter: memory.copy() for parameter, memory in state.memory.items()}
        state.attributes = [(each, _attributes(each)) for each in (*unbuilt, model.optimizer) if each is not None]
        return state

    def restore(self, model: Any) -> None:
        """Put the model in this state. It takes over the arrays, or copies them back to where they came from."""
        for owner, attributes in self.attributes:
            owner.__dict__ = attributes
        for pack, snapshot in self.packs.items():
            pack.restore(snapshot)
        for parameter, value in self.values.items():
            now = parameter.value
            if now is self.originals.get(parameter) and isinstance(now, np.ndarray) and now.flags.writeable:
                now[...] = value
            else:
                parameter.value = value
        model.rng.bit_generator.state, model.optimizer = self.generator, self.optimizer
        if self.optimizer is not None:
            self.optimizer.memory.update(self.memory)
            if any(pack not in self.packs for pack in self.optimizer.packs):
                self.optimizer.unpack()


def _attributes(owner: object) -> dict[str, Any]:
    """With lists, dicts and arrays of their own, since those change in place."""
    return {name: v.copy() if type(v) in (list, dict, np.ndarray) else v for name, v in vars(owner).items()}
