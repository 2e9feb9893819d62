"""The weights whose distance a monitor records: those that its layers are, or are parts of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.naming import Selector, walk_modules
from gengap_fast.weights.deferred import stored_parts
from gengap_fast.weights.layers import Layer, paired_layers
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.parts.wholes import weight_of
from gengap_fast.weights.ratios import agreed
from gengap_fast.weights.sides import keyed_sides
from gengap_fast.weights.sources import Source, read_source


class _Term(NamedTuple):
    name: str
    column: int  # of the first watched layer in it


class Terms:
    def __init__(
        self, model: nn.Module, layers: Sequence[Layer], taus: Floats, selector: Selector | None
    ) -> None:
        self._model = model
        source, watched = read_source(model, "the model"), [layer.tensors[0] for layer in layers]
        columns = {id(weight): column for column, weight in enumerate(watched)}
        found = []
        for layer in paired_layers(
            [source], _with_their_wholes(source, watched) if selector is None else selector
        ):
            own = sorted(columns[id(p)] for p in stored_parts(layer.tensors[0]) if id(p) in columns)
            if own and (selector is not None or layer.tensors[0].ndim > 1):
                tau = agreed(layer.name, {layers[column].name: taus[column] for column in own})
                found.append((_Term(layer.name, own[0]), tau, layer))
        found.sort(key=lambda entry: entry[0].column)
        self._terms = [term for term, _, _ in found]
        self.names = [term.name for term in self._terms]
        self.taus = np.array([tau for _, tau, _ in found])
        self.layers = [layer for _, _, layer in found]
        self.are_in_parts = any(id(layer.tensors[0]) not in columns for layer in self.layers)
        self._homes = [
            (module, name)
            for _, _, module in walk_modules(model)
            for name, parameter in module._parameters.items()
            if id(parameter) in columns
        ]

    def weights(self, watched: Sequence[Tensor]) -> list[Tensor]:
        """The weights as the model forms them now: pruning may begin or change in mid-run."""
        plain = [watched[term.column] for term in self._terms]
        if not self.are_in_parts and all(name in home._parameters for home, name in self._homes):
            return plain
        (side,) = keyed_sides([read_source(self._model, "the model")], as_stored=False)
        stored, keys = side.stored(), [side.keys.get(name, name) for name in self.names]
        return [
            weight_of(side.wholes[key], stored, "the model")
            if key in side.wholes
            else stored.get(key, weight)
            for key, weight in zip(keys, plain, strict=True)
        ]


def _with_their_wholes(source: Source, watched: Sequence[Tensor]) -> Selector:
    (side,) = keyed_sides([source], as_stored=False)
    stored, trained = side.stored(), set(map(id, watched))
    wholes = [whole.used() for whole in side.wholes.values()]
    keys = {
        k for parts in wholes if any(id(stored.get(p)) in trained for p in parts) for k in parts
    }
    chosen = trained.union(id(stored[key]) for key in keys if key in stored)
    return lambda name, tensor: id(tensor) in chosen or name in keys
