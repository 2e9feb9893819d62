"""The constants of the stability theorems, worked out from a model and its data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.bounds.result import product
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import BOUNDS
from gengap_fast.common.messages import Refusal, require_choice, require_integer, require_number
from gengap_fast.common.results import Result
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.networks.classifier import Logits, read_logits
from gengap_fast.networks.gains import Growth
from gengap_fast.networks.network import Network, whole_model_context
from gengap_fast.weights.moments import Floats

__all__ = ["NetworkConstants", "layer_tau", "network_constants"]

_DEGREES = {"relu": 1, "identity": 1, "square": 2}


@dataclass(frozen=True, eq=False)
class NetworkConstants(Result):
    """What the stability theorems need to know of a network, from `network_constants`.

    The loss is cross-entropy in bits, which lies above the 0-1 loss. The normalized losses of two
    networks differ by at most lipschitz · radius · alpha^depth · d(f, g).

    Attributes:
        layers: The names of the layers' weights.
        alpha: α, the norm to which each is scaled.
        depth: How many there are.
        lipschitz: L: the loss's Lipschitz constant, times the gains of convolutions and pooling.
        radius: R, the largest norm of an input.
        tau: `[depth]`: each layer's weight in d(f, g).
        max_loss: M, the largest value that the normalized loss can take.
        train_loss: The mean normalized loss on the data.
        n: How many examples there are.
        unmet: The assumptions that are known not to hold.
    """

    layers: tuple[str, ...]
    alpha: float
    depth: int
    lipschitz: float
    radius: float
    tau: Tensor
    max_loss: float
    train_loss: float
    n: int
    unmet: tuple[str, ...]


class Chain(NamedTuple):
    """The facts about a network's architecture that the constants need. It holds no weights."""

    areas: list[int]  # of each layer's kernel
    links: list[Growth]
    classes: int

    @staticmethod
    def of(network: Network) -> Chain:
        network.require_covered()
        links = [Growth(link.gain, link.degree) for link in network.links]
        return Chain([layer.kernel_area for layer in network.layers], links, network.classes)

    @property
    def lipschitz(self) -> float:
        gains = [(area, 0.5) for area in self.areas] + [(link.gain, 1.0) for link in self.links]
        return float(product((self._loss_slope / math.log(2), 1), *gains))

    def tau(self, alpha: float, radius: float) -> Floats:
        return _taus(self._log_norms([alpha] * len(self.links), radius)[:-1], self.links)

    def max_loss(self, alpha: float, radius: float) -> float:
        with np.errstate(over="ignore"):
            margin = self._loss_slope * np.exp(
                self._log_norms([alpha] * len(self.links), radius)[-1]
            )
        return float(np.logaddexp(0, math.log(max(1, self.classes - 1)) + margin)) / math.log(2)

    def log_output_scale(self, ratios: Sequence[float]) -> float:
        """The log of the logits' growth when each layer's weight is multiplied by its ratio."""
        total = 0.0
        for ratio, link in zip(ratios, self.links, strict=True):
            total = (total + (math.log(ratio) if ratio else -math.inf)) * link.degree
        return total

    def _log_norms(self, alphas: Sequence[float], radius: float) -> Floats:
        """The logs of the bounds c_j on each layer's output norm, and last on the logits'."""
        logarithms, entering = [], math.log(radius) if radius else -math.inf
        for alpha, area, link in zip(alphas, self.areas, self.links, strict=True):
            logarithms.append(entering + math.log(alpha) + math.log(area) / 2)
            entering = math.log(link.gain) + link.degree * logarithms[-1]
        return np.array([*logarithms, entering])

    @property
    def _loss_slope(self) -> float:
        return 1.0 if self.classes == 1 else math.sqrt(2)


def layer_tau(
    depth: int,
    *,
    activation: str | Sequence[str] = "relu",
    alpha: float | Sequence[float] = 1.0,
    radius: float = 1.0,
) -> Tensor:
    """Gives the layer weights τ under which d(f, g) bounds the change in a network's loss.

    τ_i = Π_{j<i} B_j · Π_{j≥i} L_j, where activation j is L_j-Lipschitz and stretches its input by
    at most B_j. This is for a fully connected network. `network_constants` gives τ for a model.

    Args:
        depth: How many layers the network has.
        activation: `"relu"`, `"identity"` or `"square"`, or one of them for each layer but the
            last.
        alpha: The norm to which each layer's weight is scaled, or one for each layer.
        radius: The largest norm of an input.

    Returns:
        Float64 `[depth]`, to pass as `tau=`.

    Example:
        >>> layer_tau(3, activation="square", radius=2).round()
        tensor([32., 16.,  8.], dtype=torch.float64)
    """
    depth = require_integer("depth", depth, 1)
    names = [activation] * (depth - 1) if isinstance(activation, str) else list(activation)
    alphas = np.ravel(alpha).tolist() if np.ndim(alpha) else [alpha] * depth
    if len(names) != depth - 1 or len(alphas) != depth:
        raise Refusal(
            f"A depth of {depth} needs {depth - 1} activations and {depth} values of alpha, and "
            f"there are {len(names)} and {len(alphas)}."
        )
    degrees = [_DEGREES[require_choice("activation", name, list(_DEGREES))] for name in names]
    chain = Chain([1] * depth, [Growth(degree=degree) for degree in (*degrees, 1)], 1)
    checked = [require_number("alpha", value, above=0) for value in alphas]
    log_norms = chain._log_norms(checked, require_number("radius", radius))
    return torch.from_numpy(_taus(log_norms[:-1], chain.links))


@documented(BOUNDS)
def network_constants(
    model: nn.Module,
    data: Data,
    *,
    alpha: float = 1.0,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
) -> NetworkConstants:
    """Measures the constants that the stability theorems need, for a homogeneous classifier.

    They are L, R and τ in abs(l^α(f, z) − l^α(g, z)) ≤ L·R·α^depth·d(f, g), and the largest and the
    mean of the normalized loss l^α.

    Returns:
        A `NetworkConstants`.

    Example:
        >>> data = torch.tensor([[3.0, 4.0]]), torch.tensor([0])
        >>> constants = network_constants(nn.Linear(2, 2, bias=False), data)
        >>> constants.radius, round(constants.lipschitz, 3), constants.unmet
        (5.0, 2.04, ())
    """
    alpha = require_number("alpha", alpha, above=0)
    with whole_model_context(model, forward, collate_fn, batch_size) as context:
        examples = context.read(data, "data")
        network = Network.read(context, examples)
        chain = Chain.of(network)
        logits = normalized_logits(network, examples, alpha)
    return NetworkConstants(
        layers=tuple(layer.name for layer in network.layers),
        alpha=alpha,
        depth=len(network.layers),
        lipschitz=chain.lipschitz,
        radius=logits.radius,
        tau=torch.from_numpy(chain.tau(alpha, logits.radius)),
        max_loss=chain.max_loss(alpha, logits.radius),
        train_loss=float(logits.bits().mean()),
        n=len(examples),
        unmet=network.unmet,
    )


def normalized_logits(network: Network, examples: Examples, alpha: float) -> Logits:
    return read_logits(network.predictions(examples, network.normalized(network.alphas(alpha))))


def _taus(log_norms: Floats, links: Sequence[Growth]) -> Floats:
    """Each layer's τ, from the logarithms of the bounds c on the layers' outputs.

    A link before the layer counts with its B_c, and a later one with L_c = degree · B_c.
    """
    powers = sum(
        (link.degree - 1) * c for link, c in zip(links, log_norms, strict=True) if link.degree > 1
    )
    slopes = np.log([link.degree for link in links])[::-1].cumsum()[::-1]
    with np.errstate(over="ignore"):
        taus: Floats = np.exp(powers + slopes)
    return taus
