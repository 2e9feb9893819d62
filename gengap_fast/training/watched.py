"""The layers that a monitor watches, and one reading of them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gengap_fast.common.messages import Refusal, listed, warn
from gengap_fast.common.naming import Selector
from gengap_fast.training.optimizers import held_parameters
from gengap_fast.training.reference import Reference
from gengap_fast.weights.layer_norms import compare_layers, layer_norms, roots
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.moments import Floats, Moments, start_moments
from gengap_fast.weights.ratios import Tau, layer_taus, stored_values
from gengap_fast.weights.readable import fault_of, is_layer_by_default
from gengap_fast.weights.sources import Source, read_source


class Reading(NamedTuple):
    """One step's measurements. `norms` has all the weights', then those of existing gradients."""

    norms: Moments | Floats
    with_gradient: list[int]
    scale: float
    distance: float | None = None
    zero_references: Sequence[str] = ()

    @property
    def is_ready(self) -> bool:
        """Whether `settled` would return without waiting for a GPU."""
        return not isinstance(self.norms, Moments) or self.norms.is_ready

    def settled(self) -> tuple[Floats, Floats]:
        """The gradient's norm and the weight's, for each layer."""
        norms = roots(self.norms.read()[:, 0]) if isinstance(self.norms, Moments) else self.norms
        count = len(norms) - len(self.with_gradient)
        gradient_norms = np.zeros(count)
        gradient_norms[self.with_gradient] = norms[count:] / self.scale
        return gradient_norms, norms[:count]


class DefaultLayers(list[str]):
    """The names that the default choice gave earlier, when the optimizer held fewer layers."""


class WatchedLayers:
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], selector: Selector | None, tau: Tau
    ) -> None:
        self._model = model
        self.optimizers = optimizers
        self._resized: set[str] = set()
        self._has_warned_of_base = False
        self._is_default = selector is None
        self._held = held_parameters(optimizers)
        source = read_source(model, "the model")
        held = {name: t for name, t in source.tensors.items() if id(t) in self._held}
        if not held:
            raise Refusal(
                "The optimizer holds none of the model's parameters. Pass the model that it "
                "trains, and make the optimizer after the model is sharded or replaced. "
                "DeepSpeed, which replaces them, is not supported."
            )
        if selector is None:
            _warn_of_outsiders(self._held, source)
            # An optimizer may hold a frozen base that is quantized.
            source.tensors = {
                name: t for name, t in held.items() if t.requires_grad or not fault_of(name, t, "")
            }
            source.label = "What the optimizer holds"
        self.layers = paired_layers([source], selector, as_stored=True)
        self.names = [layer.name for layer in self.layers]
        self.weights = [layer.tensors[0] for layer in self.layers]
        self.taus = layer_taus(tau, self.layers)

    def read(self, optimizer: Optimizer, scale: float, reference: Reference | None) -> Reading:
        """Measures the norms, and the distance from any reference, in one kernel call.

        A second is made only for a layer whose distance cancels in the first.
        """
        held = held_parameters(self.optimizers)
        if held.keys() != self._held.keys():
            self._follow(held)
        stepped = held if len(self.optimizers) == 1 else held_parameters([optimizer])
        gradients = {
            index: stored_values(self.names[index], gradient)
            for index, weight in enumerate(self.weights)
            if id(weight) in stepped and (gradient := weight.grad) is not None
        }
        tensors, indices = [*self.weights, *gradients.values()], list(gradients)
        if reference is not None:
            return self._read_with_distance(tensors, indices, scale, reference)
        if any(weight.dtype == torch.float64 for weight in self.weights):
            # Float64 squares can overflow or underflow, which only the host can detect and correct.
            return Reading(layer_norms(tensors), indices, scale)
        return Reading(start_moments(tensors).sent_to_host(), indices, scale)

    def _read_with_distance(
        self, tensors: list[Tensor], indices: list[int], scale: float, reference: Reference
    ) -> Reading:
        terms = reference.terms
        weights = terms.weights(self.weights)
        others = reference.beside(weights, self.weights)
        # A tensor whose norm alone is needed is paired with itself, so that it can share the call.
        a, b = list(tensors), list(tensors)
        places = {id(weight): place for place, weight in enumerate(self.weights)}
        rows, lost = [], set()
        for name, weight, other in zip(terms.names, weights, others, strict=True):
            if weight.shape != other.shape or getattr(weight, "refusal", None):
                lost.add(name)
                continue
            rows.append(places.pop(id(weight), len(a)))
            a[rows[-1] : rows[-1] + 1], b[rows[-1] : rows[-1] + 1] = [weight], [other]
        distances, _, norms, other_norms = compare_layers(a, b)
        if reference.is_lost:
            if not self._has_warned_of_base:
                self._has_warned_of_base = True
                warn(
                    "The distance is NaN from here on: a frozen weight has been changed, as by "
                    "merging an adapter, and the monitor had no copy of it. Pass a copy of the "
                    "model, or its checkpoint, as reference."
                )
            return Reading(norms[: len(tensors)], indices, scale, math.nan)
        if lost:
            if names := lost - self._resized:
                self._resized |= names
                warn(f"The distance is NaN, as layers have changed shape: {listed(sorted(names))}.")
            return Reading(norms[: len(tensors)], indices, scale, math.nan)
        zero = [terms.names[term] for term in np.flatnonzero(other_norms[rows] == 0)]
        return Reading(norms[: len(tensors)], indices, scale, terms.taus @ distances[rows], zero)

    def _follow(self, held: dict[int, Tensor]) -> None:
        """Finds the layers again once the optimizer's parameters are added to or replaced.

        Sharding replaces them.
        """
        source = read_source(self._model, "the model")
        self.weights = [
            source.tensors.get(name, weight)
            for name, weight in zip(self.names, self.weights, strict=True)
        ]
        known = self._held.keys() | map(id, self.weights)
        self._held = held
        if self._is_default and (added := _default_layers(source, held.keys() - known)):
            warn(
                f"The optimizer has gained layers that the monitor does not watch, so zeta leaves "
                f"them out: {listed(added)}. Choose them from the start with layers=."
            )


def _warn_of_outsiders(held: dict[int, Tensor], source: Source) -> None:
    inside = set(map(id, source.tensors.values()))
    if shapes := [tuple(t.shape) for key, t in held.items() if key not in inside and t.ndim >= 2]:
        warn(
            "The optimizer also holds weights that are not in the model, so zeta leaves them out: "
            f"shapes {listed(shapes)}. Pass a module that holds them all, such as a ModuleDict, "
            "or say which you mean with layers=."
        )


def _default_layers(source: Source, among: set[int]) -> list[str]:
    return [
        name
        for name, tensor in source.tensors.items()
        if id(tensor) in among and name not in source.gains and is_layer_by_default(name, tensor)
    ]
