"""From a monitored run to the bound of Theorems 5 and 6."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gengap_fast.bounds.constants import Chain, normalized_logits
from gengap_fast.bounds.generalization import average_stability_bound
from gengap_fast.bounds.result import Bound, bound, checked_delta
from gengap_fast.bounds.stability import nonsmooth_stability
from gengap_fast.common.docstrings import documented
from gengap_fast.common.keywords import BOUNDS
from gengap_fast.common.messages import Refusal, require_number
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.networks.network import Network, whole_model_context
from gengap_fast.training.monitor import Monitor, require_monitor
from gengap_fast.training.optimizers import held_parameters
from gengap_fast.training.watched import WatchedLayers
from gengap_fast.weights.layer_norms import layer_norms
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.ratios import gradient_ratios

__all__ = ["monitored_bound"]


@documented(BOUNDS)
def monitored_bound(
    monitor: Monitor,
    train: Data,
    *,
    batch_size: int,
    alpha: float = 1.0,
    delta: float = 0.05,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
) -> Bound:
    """Bounds the test error from a monitor's record of a run of plain SGD.

    It takes the stability ε from `nonsmooth_stability`, and gives L_S + sqrt((2M² + 12nMε) / (nδ)),
    as `average_stability_bound` does. The constants come from the model as it is now. For a network
    of a useful size, expect a vacuous bound.

    Args:
        monitor: One that has recorded every step, and every layer that is trained.
        train: The whole training set, in any form of data.
        batch_size: How many examples each training step took.

    Returns:
        A `Bound`.

    Example:
        >>> model, train = torch.nn.Linear(4, 2), (torch.randn(50, 4), torch.arange(50) % 2)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> monitor = Monitor(model, optimizer)
        >>> torch.nn.functional.cross_entropy(model(train[0][:10]), train[1][:10]).backward()
        >>> optimizer.step()
        >>> monitored_bound(monitor, train, batch_size=10).vacuous
        True
    """
    require_monitor(monitor)
    alpha, delta = require_number("alpha", alpha, above=0), checked_delta(delta)
    history, watched = monitor.history, monitor._watched
    if not monitor._step:
        raise Refusal("The monitor has seen no step. Make it before training starts.")
    if len(history["step"]) != monitor._step:
        raise Refusal(
            f"ζ was recorded with gaps, at {len(history['step'])} of {monitor._step} steps, and "
            "the bound sums it over every step. Use Monitor(every=1) for the whole run."
        )
    with whole_model_context(monitor._model, forward, collate_fn) as context:
        examples = context.read(train, "train")
        network = Network.read(context, examples)
        chain, logits = Chain.of(network), normalized_logits(network, examples, alpha)
        weights = {x.name: context.parameters.get(x.name) for x in network.layers}
    columns = [_column(layer.name, weights[layer.name], watched) for layer in network.layers]
    taus, max_loss = chain.tau(alpha, logits.radius), chain.max_loss(alpha, logits.radius)
    zetas, unmet = _zetas(history, columns, taus)
    constants = {"lipschitz": chain.lipschitz, "radius": logits.radius, "alpha": alpha}
    epsilon = nonsmooth_stability(
        zetas=zetas,
        lrs=history["lr"],
        lipschitz=chain.lipschitz,
        radius=logits.radius,
        alpha=alpha,
        depth=len(columns),
        max_loss=max_loss,
        n=len(examples),
        batch_size=batch_size,
    )
    train_loss = float(logits.bits().mean())
    found = average_stability_bound(
        train_loss=train_loss, epsilon=epsilon, max_loss=max_loss, n=len(examples), delta=delta
    )
    if any(layer.has_batch_norm for layer in network.layers):
        unmet.append("ζ is of the weights alone, and leaves out how batch norm moves.")
    if not (unlike := _unlike_plain_sgd(watched.optimizers)):
        _require_run_ends_here(history, watched)
    unmet = [*found.unmet, *network.unmet, *unmet, *unlike]
    return bound("Monitored bound", found.value, found.terms | epsilon.terms | constants, 1, unmet)


def _column(name: str, weight: Tensor | None, watched: WatchedLayers) -> int | None:
    """A layer's column in the monitor's history. None for a layer that no optimizer moves."""
    if weight is None:
        raise Refusal(f"The weight of {name} is computed, so the monitor has no ζ for it.")
    for column, candidate in enumerate(watched.weights):
        if candidate is weight:
            return column
    if id(weight) in held_parameters(watched.optimizers) or weight.requires_grad:
        raise Refusal(f"The bound needs ζ of every layer, and the monitor left out {name!r}.")
    return None


def _require_run_ends_here(history: Mapping[str, Tensor], watched: WatchedLayers) -> None:
    """Raises if the weights have changed since the monitor's last step.

    One step of plain SGD changes a norm by at most the rate times the gradient's norm.
    """
    lr, gradients, before = (
        history[name][-1].numpy() for name in ("lr", "grad_norm", "weight_norm")
    )
    rounding = np.array([4 * torch.finfo(weight.dtype).eps for weight in watched.weights])
    moved = (
        np.abs(layer_norms(watched.weights) - before) > 1.01 * lr * gradients + rounding * before
    )
    if moved.any():
        raise Refusal(
            f"{watched.names[moved.argmax()]!r} has changed since the monitor's last step, so its "
            "record is not of the whole run that led to these weights."
        )


def _zetas(
    history: Mapping[str, Tensor], columns: Sequence[int | None], taus: Floats
) -> tuple[Floats, list[str]]:
    """ζ at each step, with the network's τ and not the monitor's, and any unmet assumptions."""
    moved = [layer for layer, column in enumerate(columns) if column is not None]
    gradients, weights = (
        history[name].numpy()[:, np.array([columns[layer] for layer in moved], dtype=int)]
        for name in ("grad_norm", "weight_norm")
    )
    # Step 0 is never in the sum.
    has_zero = bool((weights[1:] == 0).any())
    unmet = ["A layer was all zero, and ζ leaves it out at those steps."] * has_zero
    return gradient_ratios(gradients, weights) @ taus[moved], unmet


def _unlike_plain_sgd(optimizers: Sequence[Optimizer]) -> list[str]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    found = [type(one).__name__ for one in optimizers if type(one) is not torch.optim.SGD]
    found += [key for key in ("momentum", "weight_decay") if any(g.get(key) for g in groups)]
    found += ["several optimizers"] * (len(optimizers) > 1)
    rates = {(str(group.get("lr")), str(group.get("initial_lr"))) for group in groups}
    found += ["rates that differ by group, of which the first is taken"] * (len(rates) > 1)
    return [f"Theorem 5 is for plain SGD, and this run has {', '.join(found)}."] * bool(found)
