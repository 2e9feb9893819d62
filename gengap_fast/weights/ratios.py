"""The terms of ζ, and the factors τ that it shares with d(f, g)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.weights.layers import Layer
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.readable import require_readable

Tau = float | Sequence[float] | Mapping[str, float] | Tensor | np.ndarray[Any, Any]


def gradient_ratios(gradient_norms: Floats, weight_norms: Floats) -> Floats:
    # Dividing by infinity skips a zero layer, and still lets a NaN gradient show.
    with np.errstate(over="ignore"):
        return gradient_norms / np.where(weight_norms == 0, np.inf, weight_norms)


def zero_layers_message(names: Sequence[str]) -> str:
    return f"zeta skips layers that are all zero, as their ratio is undefined: {listed(names, 20)}."


def stored_values(name: str, gradient: Tensor) -> Tensor:
    require_readable(f"{name}.grad", gradient, "the model")
    # A sparse gradient may hold a row more than once.
    return gradient.double().coalesce().values() if gradient.is_sparse else gradient


def layer_taus(tau: Tau, layers: Sequence[Layer]) -> Floats:
    values: Any = tau
    if isinstance(tau, Mapping):
        missing = [layer.name for layer in layers if layer.spellings.isdisjoint(tau)]
        unknown = tau.keys() - frozenset().union(*(layer.spellings for layer in layers))
        if missing or unknown:
            raise Refusal(
                f"tau needs one entry for each layer. Layers with no entry: {listed(missing)}. "
                f"Entries with no layer: {listed(sorted(unknown, key=str))}."
            )
        values = [
            agreed(layer.name, {k: tau[k] for k in layer.spellings & tau.keys()})
            for layer in layers
        ]
    try:
        taus = torch.as_tensor(values, dtype=torch.float64, device="cpu").tolist()
    except (TypeError, ValueError) as error:
        raise Refusal(f"tau must be a number, a sequence or a mapping, not {tau!r}.") from error
    array = np.array(taus)
    if array.shape not in ((), (len(layers),)):
        raise Refusal(
            f"tau has shape {array.shape}, and there are {len(layers)} layers: "
            f"{listed(layer.name for layer in layers)}. Give one number, or one for each."
        )
    if not np.all((array >= 0) & (array < np.inf)):
        raise Refusal(f"tau must be finite and not negative, but is {tau!r}.")
    return np.broadcast_to(array, len(layers))


def agreed(name: str, taus: Mapping[str, float]) -> float:
    """The τ of a layer with several names or parts, which must all have the same one."""
    first, *others = taus.values()
    if any(other != first for other in others):
        raise Refusal(
            f"{listed(sorted(taus))} are one weight, {name!r}, so they need the same tau. "
            "To count parts apart, choose only some of them with layers=, as '*lora_*' does."
        )
    return first
