"""Taking tensors and arrays from users."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.lazy import Lazy
from gengap_fast.common.messages import Refusal

# Numbers from a user, as a tensor, an array, or nested lists.
Numbers = Tensor | np.ndarray[Any, Any] | Sequence[Any]

FLOATS = frozenset({torch.float64, torch.float32, torch.bfloat16, torch.float16})
_LARGE = 1 << 18
_PLAIN_TYPES = Tensor, torch.nn.Parameter


def from_array(array: np.ndarray[Any, Any]) -> Tensor:
    """A tensor on the array's memory, or on a copy if torch cannot share it."""
    shareable = array.flags.behaved and array.dtype.isnative
    if not shareable or any(step < 0 or step % array.itemsize for step in array.strides):
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)


def require_unmasked(values: Any, name: str) -> None:
    """Raises for masked entries, as conversion would drop the mask and use what is under it."""
    if isinstance(values, np.ma.MaskedArray):
        has_missing = np.ma.is_masked(values)
    else:
        has_missing = type(values).__name__ == "MaskedTensor" and not values.get_mask().all()
    if has_missing:
        raise Refusal(
            f"{name} has masked entries, which are missing values. Leave those examples out, or "
            "fill them in."
        )


def is_plain_on_cpu(tensor: Tensor) -> bool:
    """Whether `tensor` is an ordinary dense CPU tensor, which needs no special handling."""
    return type(tensor) in _PLAIN_TYPES and tensor.is_cpu and tensor.layout is torch.strided


def require_values(name: str, tensor: Tensor) -> None:
    """Raises for a lazy, meta or freed tensor, which has no values. A quantized one passes."""
    if torch.nn.parameter.is_lazy(tensor):
        raise Refusal(f"{name!r} is not initialized yet. Run the model on one batch first.")
    if tensor.is_meta:
        raise Refusal(
            f"{name!r} is a meta tensor, which has no values. Load the weights first. If "
            "device_map= has offloaded it to the disk or the CPU, give each layer a device that "
            "computes."
        )
    is_strided = tensor.layout == torch.strided and not is_wrapper(tensor)
    if is_strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Refusal(f"The memory of {name!r} has been freed, as FSDP does. Gather it first.")


def require_own_values(name: str, tensor: Tensor) -> None:
    """Raises for a tensor whose values are not simply in its memory."""
    require_values(name, tensor)
    if is_wrapper(tensor):
        raise Refusal(
            f"{name!r} is a {type(tensor).__name__}, which may be sharded or quantized. "
            "Convert it to a whole floating-point tensor first, or leave it out."
        )


def is_wrapper(tensor: Tensor) -> bool:
    """Whether `tensor` is a subclass with its own `__torch_dispatch__`, such as a DTensor.

    A lazy tensor behaves as a plain one.
    """
    is_plain = type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return not is_plain and type(tensor) is not Lazy


def sent(
    tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None, copy: bool = False
) -> Tensor:
    """`tensor.to`, without blocking the host unless the target is the CPU."""
    return tensor.to(device, dtype, non_blocking=device.type != "cpu", copy=copy)


def row_peaks(values: Tensor) -> Tensor:
    """The largest magnitude under each index of the first axis."""
    rows = values.reshape(len(values), -1)
    # For a large tensor, reading it twice is cheaper than the copy that abs() makes.
    return (
        torch.maximum(rows.amax(1), -rows.amin(1)) if rows.numel() > _LARGE else rows.abs().amax(1)
    )


def norms(values: Tensor, axis: int | None = None) -> Tensor:
    """Euclidean norms, also of values whose squares would underflow."""
    found: Tensor = torch.linalg.vector_norm(values, dim=axis)
    limits = torch.finfo(values.dtype)
    # On a GPU, asking whether that is needed would cost a wait.
    if not values.numel() or (values.is_cpu and found.min() > limits.tiny**0.5 / limits.eps):
        return found
    peaks = values.abs().amax(() if axis is None else axis, keepdim=True)
    peaks = peaks.where(peaks.isfinite() & (peaks > 0), 1)
    found = torch.linalg.vector_norm(values / peaks, dim=axis) * peaks.view(found.shape)
    return found


def random_directions(size: int, count: int, like: Tensor, seed: int = 0) -> Tensor:
    """A seeded Gaussian `[size, count]` matrix, scaled to preserve norms on average."""
    draw = _drawn if size * count > _LARGE else _drawn_once
    return sent(draw(size, count, seed), like.device, like.dtype, copy=True)


def _drawn(size: int, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    drawn = torch.randn(size, count, generator=generator, dtype=torch.float32, device="cpu")
    return drawn.div_(count**0.5)


_drawn_once = functools.lru_cache(32)(_drawn)
