"""Short digests that tell whether values are the same as before, on any device."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_BLOCK = 1 << 20


def digest(values: Iterable[Any]) -> str:
    """Of tensors and JSON values. Stored files hold these, so the recipe is part of the formats."""
    state = hashlib.sha256()
    for value in values:
        if not isinstance(value, Tensor):
            state.update(json.dumps(value, sort_keys=True).encode())
            continue
        state.update(json.dumps([str(value.dtype), list(value.shape)]).encode())
        for block in _blocks(value.detach().to_dense()):
            # A copy: NumPy would make the storage of the original unresizable.
            copy = torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block)
            state.update(copy.view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()[:32]


def _blocks(tensor: Tensor) -> Iterable[Tensor]:
    if tensor.numel() <= _BLOCK:
        return [tensor] if tensor.numel() else []
    return torch.split(tensor, max(1, _BLOCK // tensor[0].numel()))
