"""VC and spectral-margin bounds, as Jiang et al. state them (arXiv 1912.02178, appendix C)."""

from __future__ import annotations

import math

from torch import nn

from gengap_fast.bounds.result import Bound, bound, checked_delta, product
from gengap_fast.bounds.starts import UNMOVED, model_at
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import BOUNDS
from gengap_fast.common.messages import Refusal, require_number
from gengap_fast.data.collating import Collate
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.networks.classifier import read_logits
from gengap_fast.networks.network import Network, folded_layers, whole_model_context
from gengap_fast.networks.spectral import operator_norm
from gengap_fast.weights.sources import Weights

__all__ = ["spectral_margin_bound", "vc_bound", "vc_dimension"]


@documented(BOUNDS)
def vc_dimension(
    model: nn.Module,
    data: Data,
    *,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
) -> Bound:
    """Bounds the VC dimension of a piecewise-linear network (Bartlett et al., 2019).

    It is d + Σ(d − i + 1)·q_i · log₂(8e·U·log₂(4e·U)), with U = Σ i·a_i. Layer i of d has q_i
    parameters and a_i activations.

    Returns:
        A `Bound`, which is vacuous if it reaches the number of examples.

    Example:
        >>> model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))
        >>> round(vc_dimension(model, torch.ones(5, 3)).value)
        358
    """
    with whole_model_context(model, forward, collate_fn) as context:
        examples = context.read(data, "data")
        network = _piecewise_linear(context, examples)
    depth, units, parameters = len(network.layers), 0, 0
    for i, layer in enumerate(network.layers, 1):
        units += i * network.activations(layer)
        parameters += (depth - i + 1) * (
            layer.weight.numel() + len(layer.weight) * (layer.bias is not None)
        )
    value = depth + parameters * math.log2(8 * math.e * units * math.log2(4 * math.e * units))
    unmet = ["The theorem is for two classes."] * (network.classes > 2)
    if any("max" in name for link in network.links for name in link.operations):
        unmet.append("The theorem has no max pooling.")
    terms = {"depth": depth, "weighted_parameters": parameters, "weighted_activations": units}
    return bound("VC dimension", value, terms, len(examples), unmet)


@documented(BOUNDS)
def vc_bound(
    model: nn.Module,
    data: Data,
    *,
    delta: float = 0.05,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
) -> Bound:
    """Bounds the test error of a piecewise-linear network by counting its weights.

    It is the training error + 4000·sqrt(d·log₂(6dn)³·P/m) + sqrt(ln(1/δ)/m), for depth d, P
    weights, m examples, and inputs of side length n.

    Returns:
        A `Bound`.

    Example:
        >>> data = torch.randn(100, 3), torch.arange(100) % 2
        >>> vc_bound(nn.Linear(3, 2), data).value > 1000
        True
    """
    delta = checked_delta(delta)
    with whole_model_context(model, forward, collate_fn, batch_size) as context:
        examples = context.read(data, "data")
        network = _piecewise_linear(context, examples)
        margins = read_logits(network.predictions(examples, network.layers)).margins()
    depth, count = len(network.layers), len(examples)
    weights = sum(layer.weight.numel() for layer in network.layers)
    capacity = depth * math.log2(6 * depth * _side(network)) ** 3 * weights
    terms = {
        "train_error": float((margins <= 0).double().mean()),
        "capacity": 4000 * math.sqrt(capacity / count),
        "confidence": math.sqrt(-math.log(delta) / count),
    }
    return bound("VC bound", sum(terms.values()), terms, 1)


@documented(BOUNDS)
def spectral_margin_bound(
    model: nn.Module,
    data: Data,
    *,
    margin: float | None = None,
    start: Weights | None = None,
    delta: float = 0.05,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
) -> Bound:
    """Bounds the test error by a network's margins and spectral norms (Pitas et al., 2017).

    It is the share of margins up to γ, plus sqrt((C²·Π‖W_i‖₂²·Σ‖W_j − W_j⁰‖²/‖W_j‖₂² + ln(m/δ)) /
    (γ²m)), with C = 84R·Σ k_i·√c_i + sqrt(ln(4n²d)). There are m examples of side length n and norm
    at most R, and d layers with kernels of side k_i and c_i channels. W⁰ is `start`, and ‖W‖₂ a
    layer's true operator norm.

    Args:
        margin: γ. By default it is the tenth percentile of the margins. That is chosen on the data,
            and the result's `unmet` says so.

    Returns:
        A `Bound`.

    Example:
        >>> data = torch.randn(100, 3), torch.arange(100) % 2
        >>> spectral_margin_bound(nn.Linear(3, 2), data, margin=1).vacuous
        True
    """
    delta = checked_delta(delta)
    with whole_model_context(model, forward, collate_fn, batch_size) as context:
        examples = context.read(data, "data")
        network = _piecewise_linear(context, examples)
        logits = read_logits(network.predictions(examples, network.layers))
        layers, margins, unmet = network.layers, logits.margins(), list(network.unmet)
        if margin is None:
            margin = float(margins.kthvalue(-(-len(margins) // 10)).values)
            unmet.append("The margin must be fixed in advance, and was chosen on the data.")
            if margin <= 0:
                raise Refusal(
                    "The model gets a tenth of data wrong or more, so there is no default margin. "
                    "Pass margin=."
                )
        margin = require_number("margin", margin, above=0)
        norms = [operator_norm(layer) for layer in layers]
    moves = network.norms
    if start is not None:
        with whole_model_context(model_at(model, start), forward) as context:
            pairs = zip(layers, folded_layers(context, examples), strict=True)
            moves = [float((now.weight - then.weight).norm()) for now, then in pairs]
        unmet += [UNMOVED] * (not any(moves))

    count = len(examples)
    widths = sum(math.sqrt(layer.kernel_area * len(layer.weight)) for layer in layers)
    constant = 84 * logits.radius * widths + math.sqrt(
        math.log(4 * _side(network) ** 2 * len(layers))
    )
    gains = [(link.gain, 1.0) for link in network.links]
    # With ‖W_j‖₂ cancelled in each term, a zero layer divides nothing.
    size = math.hypot(
        *(
            product(*gains, (move, 1), *((norm, 1) for norm in norms[:j] + norms[j + 1 :]))
            for j, move in enumerate(moves)
        )
    )
    root = math.hypot(constant * size, math.sqrt(math.log(count) - math.log(delta)))
    terms = {"margin_error": float((margins <= margin).double().mean())}
    terms["capacity"] = root / margin / math.sqrt(count)
    value = sum(terms.values())
    terms |= {"margin": margin, "radius": logits.radius}
    terms |= {f"operator_norm {x.name}": norm for x, norm in zip(layers, norms, strict=True)}
    return bound("Spectral margin bound", value, terms, 1, unmet)


def _piecewise_linear(context: CallContext, examples: Examples) -> Network:
    network = Network.read(context, examples)
    network.require_covered()
    for layer, link in zip(network.layers, network.links, strict=True):
        if link.degree > 1:
            raise Refusal(
                "The bound covers piecewise-linear networks, and what follows "
                f"{layer.name!r} has degree {link.degree}."
            )
    return network


def _side(network: Network) -> int:
    """The side length of the input image. A flat input counts as an image of one pixel."""
    first = network.layers[0]
    return max(first.input_shape[len(first.input_shape) + 2 - first.weight.ndim :], default=1)
