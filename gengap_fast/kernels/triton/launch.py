"""What the launchers share: axes as kernels take them, tile options, and split reductions."""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from gengap_fast.kernels.operands import Factor, LaunchError

INTERPRETED: bool = triton.knobs.runtime.interpret
# The block length along the reduction axis. At 32, the float32 kernels spill far more registers.
STEP = 16

# Folded axes are padded to at least this many, which covers a convolution over images.
_RANK = 3

# Several axes walked as one: their sizes, of which the first is never read, and their strides.
Axes = tuple[tuple[int, ...], tuple[int, ...]]


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` without specializing on sizes or addresses, so new models compile little."""
    names = [name for name in inspect.signature(function).parameters if name.islower()]
    return triton.jit(function, do_not_specialize=names)


def _opaque(value: Any) -> Any:
    """Encodes the integers in a tuple so that Triton cannot specialize on them.

    Inside a tuple it would do so on 1, on multiples of 16, and on 32 bits. `tiles.plain` decodes.
    """
    return tuple(map(_opaque, value)) if isinstance(value, tuple) else (value + 2**32) * 4 + 2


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
    if tensor.shape[first:last].numel() >= 2**31:
        raise LaunchError("an operand has 2**31 rows or columns")
    missing = max(0, _RANK - len(sizes))
    return (*sizes, *[1] * missing), (*strides, *[0] * missing)


def is_aligned(tensor: Tensor, depth: Axes, *rows: Axes) -> bool:
    """Whether each row is one run of memory along `depth`, which loads 16 bytes at a time."""
    (length, *_), strides = depth
    steps = (length, *(stride for _, own in rows for stride in own))
    is_run = strides[0] == 1 and math.prod(depth[0]) == length
    return is_run and tensor.data_ptr() % 16 == 0 and not any(step % 4 for step in steps)


def fold_factor(factor: Factor) -> tuple[Axes, Axes, Axes]:
    """The axes of a factor's examples, positions and features."""
    start, positions, features, end = factor.bounds
    values = factor.values
    return (
        fold(values, start, positions),
        fold(values, positions, features),
        fold(values, features, end),
    )


def tile_options(operand: Tensor, aligned: bool) -> dict[str, Any]:
    """The compile-time options of a kernel that multiplies tiles of `operand`'s dtype."""
    # Plain TF32 keeps three digits. Three TF32 products keep those of float32.
    generation = _generation(operand.device)
    split_tf32 = operand.dtype == torch.float32 and generation >= 8
    # Only sm_90 multiplies straight from shared memory. Elsewhere, and in float64, tiles of 64
    # spill registers.
    is_small = (split_tf32 and generation != 9) or (
        operand.dtype == torch.float64 and generation > 0
    )
    return {
        "ALIGNED": aligned,
        "TILE": 32 if is_small else 64,
        "STEP": STEP,
        "PRECISION": "tf32x3" if split_tf32 else "ieee",
        # More warps would halve the loads' width, and fewer would spill offsets.
        "num_warps": 4 if is_small and split_tf32 and aligned else 8,
        "num_stages": 3 if split_tf32 else 2,
    }


def multiplies_bytes(device: torch.device) -> bool:
    """Triton compiles no product of 8-bit integers for NVIDIA's cards before sm_80."""
    return not 0 < _generation(device) < 8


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
    args = tuple(_opaque(value) if isinstance(value, tuple) else value for value in args)
    with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
        try:
            kernel[grid](first, *args, **options)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A compiler or a driver can raise anything.
            cause = str(error).strip().splitlines() or ["no message"]
            raise LaunchError(f"{type(error).__name__}: {cause[-1]}") from error
