"""The weights that training started from."""

from torch import nn

from gengap_fast.gradients.copies import copy_of
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.sources import Weights, read_source


def model_at(model: nn.Module, start: Weights) -> nn.Module:
    """A copy of `model` with the parameters and buffers of `start`."""
    copy = copy_of(model)
    if isinstance(start, nn.Module):
        start = start.state_dict()
    sources = [read_source(copy.state_dict(), "the model"), read_source(start, "start")]
    for layer in paired_layers(sources, "*"):
        own, given = layer.tensors
        own.copy_(given.detach())
    return copy
