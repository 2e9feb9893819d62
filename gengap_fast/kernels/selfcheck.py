"""Small cases on which a back end's kernels are compared with the float64 reference.

They reach each form of a Triton kernel: aligned or not, and with few positions or many.
"""

from collections.abc import Callable, Iterator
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


def _layer_moments(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    a, b = ([draw(7, 5), draw(35_000)] for _ in range(2))
    yield backend.layer_moments(a, b)
    yield backend.layer_moments(a)
    yield backend.layer_moments(a, b, [(0.5, 2.0)] * 2)
    yield backend.layer_moments([a[1][1:]], [b[1][1:]])


def _factors(draw: _Draw) -> Iterator[tuple[Factor, Factor]]:
    yield _convolution(draw)
    for positions, features in (1, 19), (1, 20), (9, 20):
        yield Factor(draw(5, positions, 36)), Factor(draw(5, positions, features))


def _factored_gram(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    for left, right in zip(_factors(draw), _factors(draw), strict=True):
        backend.factored_gram(out := draw(5, 5).double(), *left, *right, bias=True)
        yield out
        # A bfloat16 model's factors, and those whose gradients only look like one's.
        a, s = (f._replace(values=f.values.bfloat16().to(f.values)) for f in left)
        for other in a, right[0]:
            backend.factored_gram(out := draw(5, 5).double(), a, s, other, s)
            yield out


def _example_gradients(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    for a, s in _convolution(draw), (Factor(draw(5, k, 600).mT) for k in (36, 19)):
        backend.example_gradients(out := draw(5, 36, 19), a, s)
        yield out


def _squared_gradients(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    backend.squared_gradients(out := draw(36, 19).double(), *_convolution(draw))
    yield out


def _dense_gram(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    for depth in 600, 601:
        backend.dense_gram(out := draw(70, 9).double(), draw(70, depth), draw(9, depth))
        yield out


def _pair_scores(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    for p in 36, 37:
        operands = draw(70, p), draw(70, 3), draw(9, p), draw(9, 3), draw(3, p)
        backend.pair_scores(out := draw(70, 9).double(), *operands)
        yield out


def _sketch_gradients(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    backend.sketch_gradients(out := draw(5, 101), *_convolution(draw), draw(36, 19), 7)
    yield out


def _sign_scores(backend: ModuleType, draw: _Draw) -> Iterator[Tensor]:
    for width in 80, 81:
        codes = (draw(70, width).frac().abs() * 256).to(torch.uint8)
        levels = (draw(3, 8 * width).frac() * 128).to(torch.int8)
        backend.sign_scores(out := draw(70, 3).double(), codes, levels)
        yield out


_CASES = {
    "layer_moments": _layer_moments,
    "factored_gram": _factored_gram,
    "example_gradients": _example_gradients,
    "squared_gradients": _squared_gradients,
    "dense_gram": _dense_gram,
    "pair_scores": _pair_scores,
    "sketch_gradients": _sketch_gradients,
    "sign_scores": _sign_scores,
}
KERNELS = tuple(_CASES)


def dtypes_of(kernel: str) -> tuple[torch.dtype, ...]:
    if kernel == "sign_scores":
        return (torch.float64,)  # of its result
    narrow = (torch.bfloat16, torch.float16) if kernel == "layer_moments" else ()
    return torch.float64, torch.float32, *narrow


def find_fault(
    backend: ModuleType, kernel: str, device: torch.device, dtype: torch.dtype
) -> str | None:
    """Why the kernel cannot be trusted on this device and dtype, or None if it can."""

    def run(module: ModuleType, where: torch.device | str, held_as: torch.dtype) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            values = torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
            return values.to(dtype).to(where, held_as)

        return [out.to("cpu", torch.float64) for out in _CASES[kernel](module, draw)]

    expected = run(reference, "cpu", torch.float64)
    try:
        result = run(backend, device, dtype)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A compiler or a driver can raise anything.
        cause = str(error).strip().splitlines() or ["no message"]
        return f"{type(error).__name__}: {cause[-1]}"
    errors = [x.dist(y) / y.norm() for x, y in zip(result, expected, strict=True)]
    error_size = float(torch.stack(errors).max())
    # Plain TF32 is off by 3e-4.
    tolerance = 1e-12 if dtype == torch.float64 or kernel == "layer_moments" else 1e-5
    return None if error_size <= tolerance else f"its result is off by {error_size:.1e}"
