"""Plain forms of the fused operations whose second derivative torch lacks, or gets wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode


@contextlib.contextmanager
def twice_differentiable() -> Iterator[None]:
    with plain_attention(), _PlainForms():
        yield


def plain_attention() -> contextlib.AbstractContextManager[Any]:
    return sdpa_kernel(SDPBackend.MATH)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """Weight norm in plain operations.

    torch's own treats the norm as constant in a second derivative.
    """
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    values = F.relu6(input + 3) / 6
    return input.copy_(values) if inplace else values


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    indices = input.flatten()
    positions = torch.arange(len(indices), device=input.device)
    if offsets is None:
        count, bags = len(input), positions // input.shape[1]
    else:
        count = len(offsets) - include_last_offset
        bags = torch.bucketize(positions, offsets.long(), right=True) - 1
    rows = F.embedding(indices, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights.reshape(-1, 1)
    kept = bags < count
    if padding_idx is not None:
        kept &= indices != padding_idx % len(weight)
    rows, places = rows[kept], bags[kept, None].expand(-1, weight.shape[1])
    reduction = "amax" if mode == "max" else mode
    empty = rows.new_zeros(count, weight.shape[1])
    return empty.scatter_reduce(0, places, rows, reduction, include_self=False)


PLAIN_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.embedding_bag: _embedding_bag,
}


class _PlainForms(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return PLAIN_FORMS.get(func, func)(*args, **(kwargs or {}))
