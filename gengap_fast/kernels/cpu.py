"""The C++ kernels. Importing this raises ImportError if they were not built."""

import os
from collections.abc import Sequence

# Torch is loaded first, so that the kernels share its OpenMP threads.
import torch
from torch import Tensor

import gengap_fast.kernels._native as _native
from gengap_fast.common.messages import Refusal
from gengap_fast.kernels.operands import Factor

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_RUNNABLE = frozenset(_native.instruction_sets())


def instruction_set() -> str:
    """The widest instruction set that the processor has and GENGAP_CPU_ISA allows."""
    cap = os.environ.get("GENGAP_CPU_ISA") or INSTRUCTION_SETS[-1]
    if cap not in INSTRUCTION_SETS:
        raise Refusal(f"GENGAP_CPU_ISA is {cap!r}. Use one of: {', '.join(INSTRUCTION_SETS)}.")
    allowed = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(cap) + 1]
    return next(name for name in reversed(allowed) if name in _RUNNABLE)


def thread_count() -> int:
    return torch.get_num_threads() if _native.has_threads() else 1


def _machine() -> tuple[str, int]:
    return instruction_set(), thread_count()


def _plain(tensor: Tensor) -> Tensor:
    # DLPack has no way to say that a view is negated.
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _factor(factor: Factor) -> tuple[Tensor, int, int]:
    return _plain(factor.values), factor.position_axes, factor.feature_axes


def layer_moments(
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None = None,
    scales: Sequence[tuple[float, float]] | None = None,
) -> Tensor:
    out = torch.zeros(len(a), 1 if b is None else 3, dtype=torch.float64, device="cpu")
    second = None if b is None else [_plain(tensor) for tensor in b]
    _native.layer_moments(*_machine(), out, [_plain(t) for t in a], second, scales)
    return out


def factored_gram(
    out: Tensor,
    left_a: Factor,
    left_s: Factor,
    right_a: Factor,
    right_s: Factor,
    *,
    bias: bool = False,
    upper: bool = False,
) -> None:
    left, right = (_factor(left_a), _factor(left_s)), (_factor(right_a), _factor(right_s))
    _native.factored_gram(*_machine(), out, *left, *right, bias, upper)


def example_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    _native.example_gradients(*_machine(), _factor(Factor(out)), _factor(a), _factor(s))


def squared_gradients(out: Tensor, a: Factor, s: Factor) -> None:
    _native.squared_gradients(*_machine(), out, _factor(a), _factor(s))


def dense_gram(
    out: Tensor, left: Tensor, right: Tensor, *, column_axes: int = 1, upper: bool = False
) -> None:
    sides = (_plain(left), column_axes), (_plain(right), column_axes)
    _native.dense_gram(*_machine(), out, *sides, upper)


def pair_scores(
    out: Tensor, left_a: Tensor, left_s: Tensor, right_a: Tensor, right_s: Tensor, weights: Tensor
) -> None:
    left, right = (_plain(left_a), _plain(left_s)), (_plain(right_a), _plain(right_s))
    _native.pair_scores(*_machine(), out, *left, *right, _plain(weights))


def sketch_gradients(out: Tensor, a: Factor, s: Factor, scales: Tensor, first: int) -> None:
    table = _plain(scales).contiguous()
    _native.sketch_gradients(*_machine(), out, _factor(a), _factor(s), table, first)


def sign_scores(out: Tensor, codes: Tensor, levels: Tensor) -> None:
    _native.sign_scores(*_machine(), out, codes.contiguous(), levels.contiguous())
