"""The weights that training started from."""

from torch import nn

from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.weights.deferred import identity, values_of
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.sources import Source, Weights, read_source

UNMOVED = "start must not depend on the data, and it equals the model's present weights."


def read_start(model: nn.Module, start: Weights) -> Source:
    source = read_source(start.state_dict() if isinstance(start, nn.Module) else start, "start")
    trained = {identity(p) for p in model.parameters() if p.requires_grad}
    for name, tensor in source.tensors.items():
        if identity(tensor) in trained:
            raise Refusal(
                f"{name!r} of start is the model's own tensor, so it moved with training. "
                "Keep copy.deepcopy(model.state_dict()) before training."
            )
    return source


def model_at(model: nn.Module, start: Weights) -> nn.Module:
    """A copy of `model` with the parameters and buffers of `start`."""
    copy = copy_of(model)
    sources = [read_source(copy.state_dict(), "the model"), read_start(model, start)]
    try:
        layers = paired_layers(sources, "*", as_stored=True)
    except Refusal as error:
        raise Refusal(
            "A bound needs a start with every parameter of the model, stored in the same parts. "
            "Keep copy.deepcopy(model.state_dict()) before training, once any adapter, norm or "
            "mask is on. "
            f"{str(error).partition(' Choose the shared')[0].partition(' Leave it out')[0]}"
        ) from error
    for layer in layers:
        own, given = layer.tensors
        own.copy_(values_of(given))
    return copy
