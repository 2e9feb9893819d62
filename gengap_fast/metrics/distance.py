"""Normalized distances between networks, and the gradient-to-weight ratio ζ."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import WEIGHTS
from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal, warn
from gengap_fast.common.naming import Selector
from gengap_fast.common.results import Result, table
from gengap_fast.weights.layer_norms import Comparison, compare_layers, layer_norms
from gengap_fast.weights.layers import Layer, paired_layers, stored_layers, warn_if_unordered
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.ratios import (
    Tau,
    gradient_ratios,
    layer_taus,
    stored_values,
    zero_layers_message,
)
from gengap_fast.weights.readable import require_readable
from gengap_fast.weights.sources import Source, Weights, read_source

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "LayerGeometry",
    "layer_angle_distance",
    "layer_geometry",
    "pairwise_angle_distance",
    "zeta",
]


@dataclass(frozen=True, eq=False, repr=False)
class LayerGeometry(Result):
    """How two networks differ in each of their L layers, from `layer_geometry`.

    The tensors are float64 `[L]`.

    Attributes:
        names: The layers, in the order of the tensors.
        distance: ‖A/‖A‖ − B/‖B‖‖: 0 for the same direction, 1.41 for a right angle, and 2 for
            opposite ones.
        angle: The angle between the two, in radians. The distance is 2·sin(angle/2).
        euclidean: ‖A − B‖.
        norm_a: ‖A‖.
        norm_b: ‖B‖.
    """

    names: tuple[str, ...]
    distance: Tensor
    angle: Tensor
    euclidean: Tensor
    norm_a: Tensor
    norm_b: Tensor

    def __repr__(self) -> str:
        return "LayerGeometry\n" + table(geometry_rows(self))

    @documented()
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draws each layer's distance as a bar.

        Returns:
            The axes.
        """
        from gengap_fast.plotting.plots import plot_by_layer

        values = {"distance": self.distance}
        return plot_by_layer(self.names, values, "normalized distance", "Distance by layer", ax)


GEOMETRY_COLUMNS = ("distance", "angle", "euclidean", "norm_a", "norm_b")


def geometry_rows(geometry: LayerGeometry) -> list[list[str]]:
    """A header, and a row of text for each layer."""
    columns = ([f"{v:.4g}" for v in getattr(geometry, name).tolist()] for name in GEOMETRY_COLUMNS)
    return [["layer", *GEOMETRY_COLUMNS], *map(list, zip(geometry.names, *columns, strict=True))]


@documented(WEIGHTS)
def layer_angle_distance(
    a: Weights, b: Weights, *, tau: Tau = 1.0, layers: Selector | None = None
) -> Tensor:
    """Measures how far apart two networks are, whatever the scale of their layers.

    d(f, g) = Σ_l τ_l · ‖A_l/‖A_l‖ − B_l/‖B_l‖‖, over the layers' weights A_l and B_l, with
    Frobenius norms. Each term is between 0 and 2, and within 1e-12 + 1e-6 · (its value) of the
    float64 one.

    Returns:
        d(f, g), as a 0-dim float64 tensor.

    Example:
        >>> layer_angle_distance(torch.tensor([3.0, 0.0]), torch.tensor([0.0, 7.0]))
        tensor(1.4142, dtype=torch.float64)
    """
    sources = [read_source(a, "a"), read_source(b, "b")]
    paired = paired_layers(sources, layers)
    return _result(_taus(tau, sources, paired) @ _compare(paired).distance, paired)


@documented(WEIGHTS)
def layer_geometry(a: Weights, b: Weights, *, layers: Selector | None = None) -> LayerGeometry:
    """Shows which layers differ between two networks, and how.

    It gives each term ‖A_l/‖A_l‖ − B_l/‖B_l‖‖ of `layer_angle_distance`, with the layer's angle,
    Euclidean distance and norms.

    Returns:
        A `LayerGeometry`, with one entry for each layer.

    Example:
        >>> layer_geometry({"w": torch.eye(2)}, {"w": -2 * torch.eye(2)})
        LayerGeometry
        layer  distance  angle  euclidean  norm_a  norm_b
        w             2  3.142      4.243   1.414   2.828
    """
    paired = paired_layers([read_source(a, "a"), read_source(b, "b")], layers)
    distance, *others = _compare(paired)
    fields = (distance, 2 * np.arcsin(distance / 2), *others)
    names = tuple(layer.name for layer in paired)
    return LayerGeometry(names, *(_result(values, paired) for values in fields))


@documented(WEIGHTS)
def pairwise_angle_distance(
    models: Iterable[Weights],
    *,
    tau: Tau = 1.0,
    layers: Selector | None = None,
    per_layer: bool = False,
) -> Tensor:
    """Compares every two of k networks, such as the checkpoints of a run.

    Entry [i, j] is `layer_angle_distance(models[i], models[j])`.

    Args:
        models: Modules, state dicts or paths of checkpoints. A generator may load each checkpoint
            into one module.
        per_layer: Whether to give each of the L layers' terms, in place of their sum.

    Returns:
        Float64 `[k, k]`, or `[L, k, k]` with `per_layer`.

    Example:
        >>> pairwise_angle_distance([torch.tensor([1.0, 0.0]), torch.tensor([0.0, 5.0])])
        tensor([[0.0000, 1.4142],
                [1.4142, 0.0000]], dtype=torch.float64)
    """
    sources = _read_models(models)
    paired = paired_layers(sources, layers)
    count, depth = len(sources), len(paired) if per_layer else 1
    alternative = "Compare fewer models at a time."
    require_room(f"The [{depth}, {count}, {count}] result", 8 * depth * count**2, _CPU, alternative)
    terms = np.zeros((depth, count, count))
    taus = _taus(tau, sources, paired)
    for index, (layer, weight) in enumerate(zip(paired, taus, strict=True)):
        # The rows of a block share one reading of each file.
        for first in range(0, count, _ROWS_IN_A_BLOCK):
            # The diagonal is computed too: it is NaN for a model that holds NaN.
            i, j = np.triu_indices(min(_ROWS_IN_A_BLOCK, count - first), m=count - first)
            i, j = first + i, first + j
            a, b = ([layer.tensors[model] for model in side.tolist()] for side in (i, j))
            terms[index if per_layer else 0, i, j] += weight * compare_layers(a, b).distance
    terms += np.triu(terms, 1).transpose(0, 2, 1)
    return _result(terms if per_layer else terms[0], paired)


@documented(WEIGHTS)
def zeta(model: Weights, *, tau: Tau = 1.0, layers: Selector | None = None) -> Tensor:
    """Measures how large the gradient is beside the weights, which limits how stable SGD is.

    ζ = Σ_l τ_l · ‖∇W_l‖ / ‖W_l‖. Times the learning rate, it bounds how far a step turns the
    network. Call it after `backward()` and before the optimizer's step, or let a `Monitor` do so.

    Args:
        model: A module, or its weights, with their `.grad`. Layers with no gradient are skipped,
            and so, with a warning, are layers that are all zero.

    Returns:
        ζ, as a 0-dim float64 tensor.

    Example:
        >>> weight = torch.tensor([[3.0, 4.0]], requires_grad=True)
        >>> weight[0, 0].backward()
        >>> zeta(weight)
        tensor(0.2000, dtype=torch.float64)
    """
    chosen = stored_layers(read_source(model, "the model"), layers)
    taus = layer_taus(tau, chosen)
    gradients = {
        index: stored_values(layer.name, layer.tensors[0].grad)
        for index, layer in enumerate(chosen)
        if layer.tensors[0].grad is not None
    }
    if not gradients:
        raise Refusal(
            "No layer has a gradient. Call zeta after backward() and before zero_grad(), "
            "on the model itself: a state dict holds no gradients."
        )
    indices = np.array(list(gradients))
    weights = [chosen[index].tensors[0] for index in gradients]
    for index, weight in zip(gradients, weights, strict=True):
        require_readable(chosen[index].name, weight, "the model")
    weight_norms, gradient_norms = layer_norms([*weights, *gradients.values()]).reshape(2, -1)
    if zero := [chosen[index].name for index in indices[weight_norms == 0]]:
        warn(zero_layers_message(zero))
    return _result(taus[indices] @ gradient_ratios(gradient_norms, weight_norms), chosen)


_CPU = torch.device("cpu")
_ROWS_IN_A_BLOCK = 32


def _compare(paired: Sequence[Layer]) -> Comparison:
    return compare_layers(*([layer.tensors[side] for layer in paired] for side in (0, 1)))


def _taus(tau: Tau, sources: Sequence[Source], paired: Sequence[Layer]) -> Floats:
    taus = layer_taus(tau, paired)
    if not isinstance(tau, Mapping) and (taus != taus[0]).any():
        warn_if_unordered(sources, paired, "tau")
    return taus


def _read_models(models: Iterable[Weights]) -> list[Source]:
    if isinstance(models, nn.Sequential | Mapping | Tensor | str) or not isinstance(
        models, Iterable
    ):
        raise Refusal(f"models is one {type(models).__name__}. Pass a list of models.")
    sources: list[Source] = []
    is_generated = not isinstance(models, Sequence | nn.ModuleList)
    for index, model in enumerate(models):
        source = read_source(model, f"model {index}")
        if is_generated and not isinstance(model, str | os.PathLike):
            # A generator may load the next checkpoint into the same module. Copies keep ties.
            source.copy_values()
        elif is_generated and any(source.label == earlier.label for earlier in sources):
            raise Refusal(
                f"models yields {source.label} twice. Files are read in place, so give each "
                "checkpoint its own, or pass a list."
            )
        sources.append(source)
    if not sources:
        raise Refusal("models is empty. Pass a list of models.")
    return sources


def _result(values: Floats, layers: Sequence[Layer]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64, device=layers[0].tensors[0].device)
