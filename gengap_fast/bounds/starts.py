"""The weights that training started from."""

from torch import nn

from gengap_fast.gradients.copies import copy_of
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.sources import Weights, identity, read_source

UNMOVED = "start must not depend on the data, and it equals the model's present weights."


def model_at(model: nn.Module, start: Weights) -> nn.Module:
    """A copy of `model` with the parameters and buffers of `start`."""
    copy = copy_of(model)
    if isinstance(start, nn.Module):
        start = start.state_dict()
    trained = {identity(p) for p in model.parameters() if p.requires_grad}
    sources = [read_source(copy.state_dict(), "the model"), read_source(start, "start")]
    for layer in paired_layers(sources, "*"):
        own, given = layer.tensors
        if identity(given) in trained:
            raise ValueError(
                f"{layer.name!r} of start is the model's own tensor, so it moved with training. "
                "Keep copy.deepcopy(model.state_dict()) before training."
            )
        own.copy_(given.detach())
    return copy
