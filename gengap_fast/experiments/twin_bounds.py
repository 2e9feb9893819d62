"""From the ends of twin runs to Theorem 6, with the normalized and the Euclidean distance."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from gengap_fast.bounds.constants import Chain
from gengap_fast.bounds.generalization import average_stability_bound
from gengap_fast.bounds.result import Bound, bound, product
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.networks.classifier import Logits, NotAClassifierError, read_logits
from gengap_fast.networks.layers import NotHomogeneousError
from gengap_fast.networks.network import Network, NotCoveredError, whole_model_context
from gengap_fast.weights.moments import Floats

_ALPHA_FACTORS = 2.0 ** np.arange(-2, 6.5, 0.5)


class Evaluated(NamedTuple):
    """A trained network's logits, from which those at any α follow."""

    logits: list[Logits]
    norms: list[float]
    unmet: tuple[str, ...]

    def bits(self, which: int, chain: Chain, alpha: float) -> Floats:
        scale = chain.log_output_scale([alpha / norm if norm else 0.0 for norm in self.norms])
        return self.logits[which].bits(scale).cpu().numpy()


class PairEnd(NamedTuple):
    first: Evaluated  # logits on the example swapped in, and on the training set
    second: Evaluated  # logits on the example swapped in
    distances: Floats  # by layer
    euclidean: float
    largest_loss: float  # in bits
    largest_gradient: float


def chain_or_reason(
    model: nn.Module, forward: Forward | None, sample: Examples
) -> tuple[Chain | None, str | None]:
    with whole_model_context(model, forward) as context:
        try:
            network = Network.read(context, sample)
            read_logits(network.predictions(sample, network.layers))
            return Chain.of(network), None
        except (NotHomogeneousError, NotAClassifierError, NotCoveredError) as error:
            return None, str(error)


def evaluated(model: nn.Module, forward: Forward | None, parts: Sequence[Examples]) -> Evaluated:
    with whole_model_context(model, forward) as context:
        network = Network.read(context, parts[-1])
        predictions = (network.predictions(part, network.layers) for part in parts)
        return Evaluated(list(map(read_logits, predictions)), network.norms, network.unmet)


def radius_of(ends: Sequence[PairEnd]) -> float:
    return max(logits.radius for end in ends for logits in end.first.logits)


def twin_bounds(
    ends: Sequence[PairEnd], chain: Chain, alpha: float, delta: float, has_other_loss: bool
) -> dict[str, Any]:
    """The fields of `TwinRuns` that need a homogeneous classifier."""
    alphas = alpha * _ALPHA_FACTORS
    normalized = _normalized_bound(ends, chain, alpha, delta)
    by_alpha = [_normalized_bound(ends, chain, other, delta).value for other in alphas.tolist()]
    changes = [abs(e.first.bits(0, chain, alpha) - e.second.bits(0, chain, alpha)) for e in ends]
    numbers = {
        "epsilon": normalized.terms["epsilon"],
        "direct": np.mean(changes),
        "alphas": alphas,
        "bound_by_alpha": by_alpha,
    }
    return {
        **{name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items()},
        "bound": normalized,
        "euclidean_bound": _euclidean_bound(ends, delta, has_other_loss),
    }


def _normalized_bound(ends: Sequence[PairEnd], chain: Chain, alpha: float, delta: float) -> Bound:
    radius = radius_of(ends)
    distance = np.mean([end.distances for end in ends], 0)
    scale = (chain.lipschitz, 1), (radius, 1), (alpha, len(chain.links))
    epsilon = product(*scale, (chain.tau(alpha, radius), 1), (distance, 1)).sum()
    train_loss = np.mean([end.first.bits(1, chain, alpha).mean() for end in ends])
    numbers = train_loss, epsilon, chain.max_loss(alpha, radius)
    constants = {"alpha": alpha, "lipschitz": chain.lipschitz, "radius": radius}
    unmet = [text for end in ends for text in end.first.unmet]
    return _theorem_6("Normalized twin bound", ends, numbers, delta, constants, unmet)


def _euclidean_bound(ends: Sequence[PairEnd], delta: float, has_other_loss: bool) -> Bound:
    losses = [[logits.bits() for logits in end.first.logits] for end in ends]
    seen = [end.largest_loss for end in ends] + [float(x.max()) for pair in losses for x in pair]
    slope = max(end.largest_gradient for end in ends) / math.log(2)
    epsilon = slope * np.mean([end.euclidean for end in ends])
    train_loss = np.mean([float(on_train.mean()) for _, on_train in losses])
    unmet = ["The largest loss of an example and gradient of a batch that were seen bound nothing."]
    unmet += ["The gradients are those of loss=, not of cross-entropy."] * has_other_loss
    numbers = train_loss, epsilon, max(*seen, np.finfo(float).tiny)
    return _theorem_6("Euclidean twin bound", ends, numbers, delta, {"lipschitz": slope}, unmet)


def _theorem_6(
    name: str,
    ends: Sequence[PairEnd],
    numbers: tuple[Any, Any, Any],
    delta: float,
    constants: dict[str, float],
    unmet: list[str],
) -> Bound:
    (train_loss, epsilon, max_loss), count = numbers, len(ends[0].first.logits[1].classes.labels)
    found = average_stability_bound(
        train_loss=train_loss, epsilon=epsilon, max_loss=max_loss, n=count, delta=delta
    )
    estimated = f"ε is an expectation, and this is an estimate from pairs={len(ends)}."
    return bound(name, found.value, found.terms | constants, 1, [estimated, *unmet, *found.unmet])
