"""Tells whether weights and losses are those of another call, or of another rank."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import listed
from gengap_fast.common.naming import walk_modules
from gengap_fast.common.tensors import is_wrapper


def weights_fingerprint(model: nn.Module) -> dict[str, str]:
    """The dtype, shape and digest of each parameter and buffer, by name."""
    return {
        prefix + name: f"{tensor.dtype} {list(tensor.shape)} {digest(_contents(tensor))}"
        for prefix, _, module in walk_modules(model)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        # Non-persistent buffers are caches, such as a table of rotary angles.
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def _contents(tensor: Tensor) -> list[Tensor]:
    """The plain tensors inside `tensor`, such as a quantized weight's integers and scales."""
    if not (is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__")):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in _contents(part)]


def weights_difference(before: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    if lone := sorted(before.keys() ^ now.keys()):
        return f"only one of the two models has {listed(lone, 3)}"
    changed = [name for name in now if now[name] != before[name]]
    for name in changed:
        first, second = (side[name].rpartition(" ")[0] for side in (before, now))
        if first != second:
            return f"{name!r} is {second}, against {first}"
    return f"the values of {listed(changed, 3)} are not the same" if changed else None


def are_same_values(first: Tensor, second: Tensor, model_dtype: torch.dtype) -> bool:
    """Whether two results agree, up to the rounding of another device, batch size or threads."""
    return first.shape == second.shape and _are_close(first, second, _rounding(model_dtype))


def are_same_loss_samples(first: Tensor, second: Tensor, model_dtype: torch.dtype) -> bool:
    if first.shape != second.shape:
        return False
    rounding = _rounding(model_dtype)
    # Rounding can take a gradient across a kink.
    tolerances = {0: rounding, 2: max(rounding, 1e-2)}
    # Row 1 is the loss at a fixed output, which a model's own loss cannot be given.
    if first[1].any() and second[1].any():
        tolerances[1] = _rounding(torch.float32)
    return all(_are_close(first[row], second[row], most) for row, most in tolerances.items())


def _rounding(model_dtype: torch.dtype) -> float:
    # A float64 model may compute partly in float32.
    return 1e-4 if model_dtype.itemsize >= 4 else 16 * torch.finfo(model_dtype).eps


def _are_close(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = first.cpu().double(), second.cpu().double()
    floor = torch.finfo(torch.float32).tiny
    return bool((first - second).norm() <= tolerance * first.norm() + floor)
