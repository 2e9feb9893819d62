"""Small cases on which a back end's kernels are compared with the float64 reference."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from gengap_fast.kernels import reference
from gengap_fast.kernels.operands import Factor

# Makes a random operand of the given shape.
_Draw = Callable[..., Tensor]


def _convolution(draw: _Draw) -> tuple[Factor, Factor]:
    patches = draw(5, 4, 5, 6).unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 1, 4, 5)
    return Factor(patches, 2, 3), Factor(draw(5, 19, 3, 4).permute(0, 2, 3, 1), 2, 1)


def _layer_moments(backend: ModuleType, draw: _Draw) -> Tensor:
    a, b = ([draw(7, 5), draw(35_000)] for _ in range(2))
    moments: Tensor = backend.layer_moments(a, b)
    return moments


def _factored_gram(backend: ModuleType, draw: _Draw) -> Tensor:
    out = draw(5, 5).double()
    backend.factored_gram(out, *_convolution(draw), *_convolution(draw), bias=True)
    return out


def _example_gradients(backend: ModuleType, draw: _Draw) -> Tensor:
    out = draw(5, 36, 19)
    backend.example_gradients(out, *_convolution(draw))
    return out


def _dense_gram(backend: ModuleType, draw: _Draw) -> Tensor:
    out = draw(70, 9).double()
    backend.dense_gram(out, draw(70, 600), draw(9, 600))
    return out


def _pair_scores(backend: ModuleType, draw: _Draw) -> Tensor:
    out = draw(70, 9).double()
    backend.pair_scores(out, draw(70, 37), draw(70, 3), draw(9, 37), draw(9, 3), draw(3, 37))
    return out


_CASES = {
    "layer_moments": _layer_moments,
    "factored_gram": _factored_gram,
    "example_gradients": _example_gradients,
    "dense_gram": _dense_gram,
    "pair_scores": _pair_scores,
}
KERNELS = tuple(_CASES)


def dtypes_of(kernel: str) -> tuple[torch.dtype, ...]:
    narrow = (torch.bfloat16, torch.float16) if kernel == "layer_moments" else ()
    return torch.float64, torch.float32, *narrow


def find_fault(
    backend: ModuleType, kernel: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Why the kernel cannot be trusted on this device and dtype, or None if it can."""

    def run(module: ModuleType, where: torch.device | str, held_as: torch.dtype) -> Tensor:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            return values.to(dtype).to(where, held_as)

        return _CASES[kernel](module, draw).to("cpu", torch.float64)

    expected = run(reference, "cpu", torch.float64)
    try:
        result = run(backend, device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver can raise anything.
        cause = str(error).strip().splitlines() or ["no message"]
        return f"{type(error).__name__}: {cause[-1]}"
    error_size = float((result - expected).norm() / expected.norm())
    # Plain TF32 is off by 3e-4.
    tolerance = 1e-12 if dtype == torch.float64 or kernel == "layer_moments" else 1e-5
    return None if error_size <= tolerance else f"its result is off by {error_size:.1e}"
