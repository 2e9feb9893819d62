"""The weights that a monitor measures its distance from."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from gengap_fast.common.messages import MissingFileError, Refusal
from gengap_fast.training.terms import Terms
from gengap_fast.weights.deferred import Deferred, stored_parts, values_of, with_stored_parts
from gengap_fast.weights.layer_norms import layer_norms
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.moments import dense
from gengap_fast.weights.shards import cut_like, is_sharded, local_part, whole, with_local_part
from gengap_fast.weights.sources import Weights, read_source

_SAMPLED = 256


class Reference:
    """Keeps its own copy, as training may change the tensors or overwrite the file.

    A frozen part that is the model's own, such as the base under "start", is shared and not copied.
    The methods take `watched`, the tensors that the monitor watches, as they are now.
    """

    def __init__(
        self, weights: Weights, model: nn.Module, terms: Terms, watched: Sequence[Tensor]
    ) -> None:
        self.is_start = isinstance(weights, str) and weights == "start"
        self.terms = terms
        self._weights: list[Tensor] = []  # one for each term
        self._shared: dict[int, tuple[Tensor, Tensor]] = {}  # each with a sample of its values
        self.is_lost = False  # whether a shared part has been written to
        if not self.is_start:
            if isinstance(weights, str) and not Path(weights).expanduser().exists():
                raise MissingFileError(
                    f'reference is {weights!r}: there is no such file. Pass "start", or weights.'
                )
            self._keep(_partners(weights, model, terms), watched)
            self._norms = torch.from_numpy(layer_norms(self._weights))

    def beside(self, weights: Sequence[Tensor], watched: Sequence[Tensor]) -> list[Tensor]:
        """The reference weights, on the devices and shards of `weights`.

        For "start", the first call copies `weights`.
        """
        if not self._weights:
            self._keep(weights, watched)
        self._follow_shared()
        for index, (own, weight) in enumerate(zip(self._weights, weights, strict=True)):
            is_moved = own.device != weight.device or is_sharded(own) != is_sharded(weight)
            if is_moved and not isinstance(own, Deferred) and not isinstance(weight, Deferred):
                self._weights[index] = _copy_beside(own, weight)
        return self._weights

    def state(self, *, gather: bool) -> dict[str, Any]:
        self._follow_shared()
        return self._stored(gather) | {"is_lost": self.is_lost}

    def _stored(self, gather: bool) -> dict[str, Any]:
        """The reference as saved in a state.

        Of weights that the user gave, only norms are saved.
        """
        if not self.is_start:
            return {"norms": self._norms.clone()}
        parts = [None if id(p) in self._shared else p for p in _parts(self._weights)]
        if not any(part is not None and is_sharded(part) for part in parts):
            return {"weights": [p if p is None else p.cpu() for p in parts], "rank": None}
        if not gather:
            shards = [p if p is None else local_part(p).cpu() for p in parts]
            return {"weights": shards, "rank": _rank()}
        # A layer at a time, so that no device fills. Only a node's first rank may have to save.
        gathered = (p if p is None else whole(p) for p in parts)
        kept = [p if p is None else p.cpu() for p in gathered if _is_first_on_its_node()]
        return {"weights": kept, "rank": None}

    def load(self, state: Mapping[str, Any], watched: Sequence[Tensor], version: int) -> None:
        if self.is_start != ("weights" in state):
            stored = '"start"' if "weights" in state else "weights that were passed in"
            raise Refusal(f"The state's reference is {stored}, and this monitor's is not.")
        if not self.is_start:
            return self._require_norms(state["norms"].cpu().numpy(), version)
        if not state["weights"]:
            self._weights = []
            return None
        if state["rank"] is not None and (
            state["rank"] != _rank() or not any(map(is_sharded, watched))
        ):
            raise Refusal(
                "The state holds the shards of rank {} of {}. ".format(*state["rank"])
                + "Under FSDP2, each rank must save and load its own monitor state."
            )
        weights = self.terms.weights(watched)
        # Version 1 has the watched tensors alone. Any other part starts as it is now.
        guides = list(watched) if version == 1 else _parts(weights)
        shapes = [None if part is None else part.shape for part in state["weights"]]
        if len(guides) != len(shapes) and shapes == [weight.shape for weight in weights]:
            # They were plain weights at the start, and have been pruned since.
            weights = guides = list(state["weights"])
        if len(guides) != len(state["weights"]):
            raise Refusal(
                "The state's reference is made of other parts than the model's weights. Prune or "
                "adapt the model as it was when the run began."
            )
        stored_for = {
            id(guide): part
            if state["rank"] is None
            else with_local_part(guide, part.to(guide.device))
            for guide, part in zip(guides, state["weights"], strict=True)
            if part is not None
        }
        self.is_lost = state.get("is_lost", False)
        return self._keep(weights, watched, stored_for)

    def _follow_shared(self) -> None:
        """Copies a shared part once it is unfrozen, and sets `is_lost` if one has changed."""
        for key, (part, sample) in list(self._shared.items()):
            now = _sample(part).to(sample.device)
            # Merging and unmerging an adapter leaves rounding.
            rounding = 4 * torch.finfo(part.dtype).eps * sample.norm()
            self.is_lost |= now.shape != sample.shape or bool(now.dist(sample) > rounding)
            if part.requires_grad:
                del self._shared[key]
                self._replace(part, _copy_beside(part, part))

    def _replace(self, old: Tensor, new: Tensor) -> None:
        self._weights = [
            with_stored_parts(w, lambda p: new if p is old else p) for w in self._weights
        ]

    def _require_norms(self, stored: np.ndarray[Any, Any], version: int) -> None:
        own = self._norms.numpy()
        if version == 1 and (self.terms.are_in_parts or len(stored) != len(own)):
            # Version 1 stored the norms of the parts.
            own = layer_norms(_parts(self._weights))
            is_same = all(np.isclose(norm, own, 1e-9, 0, equal_nan=True).any() for norm in stored)
        else:
            is_same = np.allclose(stored, own, 1e-9, 0, equal_nan=True)
        if not is_same:
            raise Refusal(
                "The state was recorded against other reference weights. Pass the same "
                'ones again, or use reference="start", which the state keeps.'
            )

    def _keep(
        self,
        weights: Sequence[Tensor],
        watched: Sequence[Tensor],
        stored_for: Mapping[int, Tensor] = {},
    ) -> None:
        trained = set(map(id, watched))
        copies: dict[int, Tensor] = {}
        self._shared, self._weights = {}, []
        for weight, live in zip(weights, self.terms.weights(watched), strict=True):
            guides = stored_parts(live)
            for part in stored_parts(weight):
                if id(part) in copies:
                    continue
                is_own = any(part is own for own in guides)
                is_frozen = isinstance(part, nn.Parameter) and not (
                    part.requires_grad or id(part) in trained
                )
                if is_own and is_frozen and id(part) not in stored_for:
                    copies[id(part)], self._shared[id(part)] = part, (part, _sample(part))
                    continue
                guide = (
                    part
                    if is_own
                    else next((g for g in guides if g.shape == part.shape), guides[0])
                )
                copies[id(part)] = _copy_beside(stored_for.get(id(part), part), guide)
            self._weights.append(with_stored_parts(weight, lambda part: copies[id(part)]))


def _sample(part: Tensor) -> Tensor:
    values = local_part(part).detach()
    return values.reshape(-1)[:: max(1, values.numel() // _SAMPLED) | 1].to(
        torch.float64, copy=True
    )


def _parts(weights: Sequence[Tensor]) -> list[Tensor]:
    return list({id(part): part for weight in weights for part in stored_parts(weight)}.values())


def _partners(reference: Weights, model: nn.Module, terms: Terms) -> list[Tensor]:
    own = [layer.tensors[0] for layer in terms.layers]
    chosen = set(map(id, _parts(own)))
    sources = [read_source(model, "the model"), read_source(reference, "the reference")]
    paired = paired_layers(sources, lambda _, tensor: id(tensor) in chosen)
    uses = Counter(id(layer.tensors[0]) for layer in paired)
    if any(uses[id(weight)] > 1 for weight in own):
        raise Refusal(
            "The reference gives different values to names that are one tied weight in the "
            "model. Pass a state dict with only one of those names."
        )
    by_name = {name: layer.tensors[1] for layer in paired for name in layer.spellings}
    return [by_name[name] for name in terms.names]


def _copy_beside(tensor: Tensor, weight: Tensor) -> Tensor:
    """A copy of `tensor` on the device and shards of `weight`.

    It keeps its dtype, and takes the weight's memory format, so that the kernel streams both.
    """
    if isinstance(tensor, Deferred):
        tensor = values_of(tensor)
    if tensor.shape != weight.shape:
        return whole(tensor).detach().to(weight.device, copy=True)
    like = dense(local_part(weight).detach())
    copy = torch.empty_like(like, dtype=tensor.dtype)
    return with_local_part(weight, copy.copy_(dense(cut_like(tensor, weight).detach())))


def _rank() -> list[int]:
    return [dist.get_rank(), dist.get_world_size()] if dist.is_initialized() else [0, 1]


def _is_first_on_its_node() -> bool:
    return dist.get_rank() == 0 or dist.get_node_local_rank(fallback_rank=dist.get_rank()) == 0
