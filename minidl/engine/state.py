"""All that training changes. Divergence, early stopping, a refused call and the model file all go back to one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from minidl.layers import Parameter
from minidl.losses.base import parameters_of
from minidl.optimizers import Optimizer
from minidl.optimizers.packing import Memory, Pack, PackSnapshot
from minidl.support import Snapshot


@dataclass
class TrainingState:
    """The values of some parameters, the random generator, and the optimizer with what it remembers of them."""

    values: dict[Parameter, np.ndarray]
    generator: Mapping[str, Any]
    optimizer: Optimizer | None
    memory: dict[Parameter, Memory]
    #: Those of layers that are yet to be built, say, or of the optimizer.
    attributes: Snapshot | None = None
    ledger: dict[str, Any] | None = None
    #: A snapshot's packed parameters, which are in neither `values` nor `memory`.
    packs: dict[Pack, PackSnapshot] = field(default_factory=dict)
    #: The arrays of which a snapshot's `values` are copies.
    originals: dict[Parameter, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Any, parameters: Iterable[Parameter] | None = None) -> TrainingState:
        """The state of all the model's parameters, or of these, as it is. It shares the model's arrays."""
        values = {each: each.stored for each in (everything_in(model) if parameters is None else parameters)}
        remembered = model.optimizer._minidl.memory if model.optimizer else {}
        memory = {each: remembered[each] for each in values if each in remembered}
        return cls(values, model.rng.bit_generator.state, model.optimizer, memory)

    @classmethod
    def snapshot(
        cls, model: Any, parameters: Iterable[Parameter] | None = None, owners: Sequence[object] = ()
    ) -> TrainingState:
        """A copy of that state, and of the attributes of `owners`, which can be restored once."""
        loose, packs = dict.fromkeys(everything_in(model) if parameters is None else parameters), {}
        for pack in model.optimizer._minidl.packs if model.optimizer else ():
            if pack.is_current() and all(map(loose.__contains__, pack.parameters)):
                packs[pack] = pack.snapshot()  # far quicker than parameter by parameter
                for parameter in pack.parameters:
                    del loose[parameter]
        state = cls.of(model, loose)
        state.packs, state.originals = packs, state.values
        state.values = {parameter: value.copy() for parameter, value in state.values.items()}
        state.memory = {parameter: memory.copy() for parameter, memory in state.memory.items()}
        state.attributes = Snapshot(owners) if owners else None
        if model.optimizer:
            state.ledger = vars(model.optimizer._minidl) | {"memory": dict(model.optimizer._minidl.memory)}
        return state

    def restore(self, model: Any) -> None:
        """Put the model in this state. It takes over the arrays, or copies them back to where they came from."""
        if self.attributes:
            self.attributes.restore()
        for pack, snapshot in self.packs.items():
            pack.restore(snapshot)
        for parameter, value in self.values.items():
            now = parameter.stored
            if now is self.originals.get(parameter) and isinstance(now, np.ndarray) and now.flags.writeable:
                now[...] = value
            else:
                parameter.stored = value
        model.rng.bit_generator.state, model.optimizer = self.generator, self.optimizer
        if self.optimizer is not None:
            self.optimizer._minidl.__dict__ = self.ledger or vars(self.optimizer._minidl)
            self.optimizer._minidl.memory.update(self.memory)
            if any(pack not in self.packs for pack in self.optimizer._minidl.packs):
                self.optimizer._minidl.unpack()


def everything_in(model: Any) -> list[Parameter]:
    """The model's parameters and statistics, and those of its loss."""
    return [*dict.fromkeys([*model.state(), *parameters_of(model.loss).values()])]
