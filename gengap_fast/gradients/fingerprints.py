"""Tells whether weights and data are those of another call, or of another rank."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import listed
from gengap_fast.common.naming import walk_modules
from gengap_fast.gradients.batches import Examples, map_leaves


def weights_fingerprint(model: nn.Module) -> dict[str, str]:
    """The dtype, shape and digest of each parameter and buffer, by name."""
    return {
        prefix + name: f"{tensor.dtype} {list(tensor.shape)} {digest([tensor])}"
        for prefix, _, module in walk_modules(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        # The others are caches, such as a table of rotary angles.
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def weights_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    if lone := sorted(before.keys() ^ now.keys()):
        return f"only one of the two models has {listed(lone, 3)}"
    changed = [name for name in now if now[name] != before[name]]
    for name in changed:
        first, second = (side[name].rpartition(" ")[0] for side in (before, now))
        if first != second:
            return f"{name!r} is {second}, against {first}"
    return f"the values of {listed(changed, 3)} are not the same" if changed else None


def data_fingerprint(examples: Examples) -> str:
    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return digest([leaf])
        if isinstance(leaf, np.ndarray):
            return [describe(item) for item in leaf.flat]
        # Another object's repr may hold its address.
        return leaf if isinstance(leaf, int | float | str | None) else type(leaf).__name__

    segments = (map_leaves(describe, (s.inputs, s.targets)) for s in examples.segments)
    return f"{len(examples)} examples, {digest(segments)}"


def are_same_values(first: Tensor, second: Tensor, model_dtype: torch.dtype) -> bool:
    """To the rounding of another device, batch size or thread count."""
    if first.shape != second.shape:
        return False
    first, second = first.cpu().double(), second.cpu().double()
    # A float64 model may compute partly in float32.
    tolerance = 1e-4 if model_dtype.itemsize >= 4 else 16 * torch.finfo(model_dtype).eps
    floor = torch.finfo(torch.float32).tiny
    return bool((first - second).norm() <= tolerance * first.norm() + floor)
