"""Catching a list of layers that is made into a "new" model although it has already been trained.

In cross-validation such a model has seen the rows that it is tested on, and scores well on anything.
"""

import weakref
from typing import Any

from minidl.layers import Layer, Parameter
from minidl.layers.containers import Chain

#: Under one of its parameters, what each trained model was made of, and the model. A copy is not in here.
_trained: weakref.WeakKeyDictionary[Parameter, dict[Any, weakref.ref[Layer]]] = weakref.WeakKeyDictionary()


def _makeup(model: Chain) -> tuple[Any, ...]:
    return tuple((type(layer), *map(weakref.ref, layer.scales())) for layer in model.layers)


def check_not_trained_as_another(model: Chain) -> None:
    """Refuse a model whose layers are exactly those of another that was trained."""
    for parameter in () if model.is_slice else [*model.scales()][:1]:
        owner = _trained.get(parameter, {}).get(_makeup(model))
        if owner is not None and owner() is not model:
            raise ValueError(
                "These layers were already trained as another model, and would keep their weights. For a fresh "
                "model, make new layers, for example in a function that returns the list. To go on from the trained "
                "weights, use that model, model[:] or model.copy()."
            )


def note_trained(model: Chain) -> None:
    """Remember that these layers have been trained as this model."""
    for parameter in [*model.scales()][:1]:
        _trained.setdefault(parameter, {}).setdefault(_makeup(model), weakref.ref(model))
