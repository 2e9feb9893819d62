"""The loss of a network whose layers are scaled to given norms."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gengap_fast.common.docstrings import documented
from gengap_fast.data.batches import require_finite
from gengap_fast.data.collating import Collate
from gengap_fast.data.reading import Data
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.gradients.model.runner import Forward
from gengap_fast.networks.network import Alpha, Network, whole_model_context

__all__ = ["normalized_loss"]


@documented()
def normalized_loss(
    model: nn.Module,
    data: Data,
    *,
    alpha: Alpha = 1.0,
    loss: Loss | None = None,
    forward: Forward | None = None,
    collate_fn: Collate | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """Measures the loss with the scale of the weights taken out, so that networks can be compared.

    It is the mean loss after each layer's weight W is replaced by α · W/‖W‖. Batch norm is folded
    into its layer first, and biases scale so that no predicted class changes.

    Args:
        model: A homogeneous chain: linear layers and convolutions, with ReLU, pooling and the like
            between them.
        alpha: α: one norm for all layers, a sequence with one for each, or a mapping by name.

    Returns:
        The mean loss, as a 0-dim float64 tensor.

    Example:
        >>> model = nn.Linear(1, 1, bias=False)
        >>> _ = nn.init.constant_(model.weight, 50.0)
        >>> data = torch.ones(1, 1), torch.zeros(1, 1)
        >>> normalized_loss(model, data, alpha=3, loss=nn.MSELoss())
        tensor(9., dtype=torch.float64)
    """
    objective = Scalar("loss", loss)
    with whole_model_context(model, forward, collate_fn, batch_size) as context:
        examples = context.read(data, "data")
        network = Network.read(context, examples)
        total = torch.zeros((), dtype=torch.float64, device=context.device)
        layers = network.normalized(network.alphas(alpha))
        for batch, prediction, _ in network.predictions(examples, layers):
            with InFloat64():
                (component,) = objective.components(prediction, batch)
                losses = component(prediction, slice(None)).detach()
            require_finite([("normalized loss", losses)], "{}", batch)
            total += losses.sum()
        return total / len(examples)
