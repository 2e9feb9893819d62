"""What the launchers share: axes as kernels take them, tile options, and split reductions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from gengap_fast.kernels.operands import Factor

INTERPRETED: bool = triton.knobs.runtime.interpret
# Along the reduction axis. At 32, the float32 kernels spill far more registers.
STEP = 16

# Several axes walked as one: the sizes of all but the first, and the strides of all.
Axes = tuple[tuple[int, ...], tuple[int, ...]]


def fold(tensor: Tensor, first: int, last: int) -> Axes:
    """Axes `first` to `last - 1`, merged where their strides allow it."""
    sizes: list[int] = []
    strides: list[int] = []
    for size, stride in zip(tensor.shape[first:last], tensor.stride()[first:last], strict=True):
        if size == 1:
            continue
        if sizes and strides[-1] == size * stride:
            sizes[-1] *= size
            strides[-1] = stride
        else:
            sizes.append(size)
            strides.append(stride)
    if len(sizes) > 1 and tensor.shape[first:last].numel() >= 2**31:
        raise ValueError("A strided operand has 2**31 rows or more. Pass a smaller batch_size.")
    return (0, *sizes[1:]), tuple(strides) or (0,)


def fold_factor(factor: Factor) -> tuple[Axes, Axes, Axes]:
    """The axes of a factor's examples, positions and features."""
    start, positions, features, end = factor.bounds
    values = factor.values
    return (
        fold(values, start, positions),
        fold(values, positions, features),
        fold(values, features, end),
    )


def tile_options(operand: Tensor) -> dict[str, Any]:
    """The compile-time options of a kernel that multiplies tiles of `operand`'s dtype."""
    # Plain TF32 keeps three digits. Three TF32 products keep those of float32.
    generation = _generation(operand.device)
    split_tf32 = operand.dtype == torch.float32 and generation >= 8
    # Only sm_90 multiplies straight from shared memory. Elsewhere the three spill at 64.
    is_small = split_tf32 and generation != 9
    return {
        "TILE": 32 if is_small else 64,
        "STEP": STEP,
        "PRECISION": "tf32x3" if split_tf32 else "ieee",
        "num_warps": 4 if is_small else 8,
        "num_stages": 3 if split_tf32 else 2,
    }


def _generation(device: torch.device) -> int:
    """An NVIDIA GPU's major compute capability, and 0 for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    return torch.cuda.get_device_capability(device)[0]


def tile_count(rows: int, columns: int, options: dict[str, Any]) -> int:
    count: int = triton.cdiv(rows, options["TILE"]) * triton.cdiv(columns, options["TILE"])
    return count


def split_length(length: int, unit: int, tiles: int, device: torch.device) -> int:
    """How much of a reduction axis one program takes, so that few tiles still fill the GPU."""
    cores = 2
    if device.type == "cuda":
        cores = torch.cuda.get_device_properties(device).multi_processor_count
    splits: int = triton.cdiv(4 * cores, tiles)
    units: int = triton.cdiv(length, splits * unit)
    return units * unit


@contextlib.contextmanager
def partial_sums(out: Tensor, splits: int) -> Iterator[Tensor]:
    """`[splits, *out.shape]` to add to, summed into `out` in a fixed order, with no atomics."""
    if splits == 1:
        yield out[None]
        return
    partials = out.new_zeros(splits, *out.shape)
    yield partials
    out += partials.sum(0)


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument, which need not be the current one."""
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        kernel[grid](first, *args, **options)
