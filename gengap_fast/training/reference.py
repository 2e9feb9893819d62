"""The weights that a monitor measures its distance from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gengap_fast.common.messages import MissingFileError
from gengap_fast.metrics.layer_norms import layer_norms
from gengap_fast.metrics.moments import dense
from gengap_fast.weights.layers import Layer, paired_layers
from gengap_fast.weights.shards import cut_like, is_sharded, local_part, whole, with_local_part
from gengap_fast.weights.sources import Weights, read_source


class Reference:
    """Keeps its own copy, as training may change the tensors or overwrite the file."""

    def __init__(self, weights: Weights, model: nn.Module, layers: Sequence[Layer]) -> None:
        self.is_start = isinstance(weights, str) and weights == "start"
        self._tensors: list[Tensor] = []
        if not self.is_start:
            if isinstance(weights, str) and not Path(weights).expanduser().exists():
                raise MissingFileError(
                    f'reference is {weights!r}: there is no such file. Pass "start", or weights.'
                )
            given = _partners(weights, model, layers)
            self._keep(given, [layer.tensors[0] for layer in layers])
            self._norms = torch.from_numpy(layer_norms(self._tensors))

    def beside(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """The copy, placed as the weights are now. "start" is the weights at the first call."""
        if not self._tensors:
            self._keep(weights, weights)
        for index, (tensor, weight) in enumerate(zip(self._tensors, weights, strict=True)):
            if tensor.device != weight.device or is_sharded(tensor) != is_sharded(weight):
                self._tensors[index] = _copy_beside(tensor, weight)
        return self._tensors

    def state(self, *, gather: bool) -> dict[str, Any]:
        """Weights that the user gave are not stored, only recognized by their norms."""
        if not self.is_start:
            return {"norms": self._norms.clone()}
        if not any(map(is_sharded, self._tensors)):
            return {"weights": [tensor.cpu() for tensor in self._tensors], "rank": None}
        if not gather:
            shards = [local_part(tensor).cpu() for tensor in self._tensors]
            return {"weights": shards, "rank": _rank()}
        # A trainer saves the state of rank 0 alone. A layer at a time, so that no device fills.
        layers = (whole(tensor) for tensor in self._tensors)
        return {"weights": [layer.cpu() for layer in layers if not dist.get_rank()], "rank": None}

    def load(self, state: Mapping[str, Any], weights: Sequence[Tensor]) -> None:
        if self.is_start != ("weights" in state):
            stored = '"start"' if "weights" in state else "weights that were passed in"
            raise ValueError(f"The state's reference is {stored}, and this monitor's is not.")
        if not self.is_start:
            norms = state["norms"].cpu()
            if not torch.allclose(norms, self._norms, rtol=1e-9, atol=0, equal_nan=True):
                raise ValueError(
                    "The state was recorded against other reference weights. Pass the same "
                    'ones again, or use reference="start", which the state keeps.'
                )
            return
        stored_weights = state["weights"]
        if state["rank"] is not None:
            if state["rank"] != _rank() or not any(map(is_sharded, weights)):
                raise ValueError(
                    "The state holds the shards of rank {} of {}. ".format(*state["rank"])
                    + "Under FSDP2, each rank must save and load its own monitor state."
                )
            pairs = zip(weights, stored_weights, strict=True)
            stored_weights = [with_local_part(w, part.to(w.device)) for w, part in pairs]
        self._keep(stored_weights, weights[: len(stored_weights)])

    def _keep(self, tensors: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        self._tensors = [_copy_beside(*pair) for pair in zip(tensors, weights, strict=True)]


def _partners(reference: Weights, model: nn.Module, layers: Sequence[Layer]) -> list[Tensor]:
    watched = {id(layer.tensors[0]) for layer in layers}
    sources = [read_source(model, "the model"), read_source(reference, "the reference")]
    paired = paired_layers(sources, lambda _, tensor: id(tensor) in watched)
    if len(paired) > len(layers):
        raise ValueError(
            "The reference gives different values to names that are one tied weight in the "
            "model. Pass a state dict with only one of those names."
        )
    by_name = {name: layer.tensors[1] for layer in paired for name in layer.spellings}
    return [by_name[layer.name] for layer in layers]


def _copy_beside(tensor: Tensor, weight: Tensor) -> Tensor:
    """In its own dtype, and the weight's memory format, so that the kernel streams both."""
    if tensor.shape != weight.shape:
        return whole(tensor).detach().clone()
    like = dense(local_part(weight).detach())
    copy = torch.empty_like(like, dtype=tensor.dtype)
    return with_local_part(weight, copy.copy_(dense(cut_like(tensor, weight).detach())))


def _rank() -> list[int]:
    return [dist.get_rank(), dist.get_world_size()] if dist.is_initialized() else [0, 1]
