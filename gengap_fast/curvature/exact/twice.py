"""Plain forms of the fused operations whose second derivative torch lacks, or gets wrong."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from gengap_fast.curvature.exact.convolution import CONVOLUTIONS
from gengap_fast.gradients.capture.expansions.bags import plain_embedding_bag


@contextlib.contextmanager
def twice_differentiable(*, for_hessian: bool = False) -> Iterator[None]:
    with plain_attention(), _Forms(PLAIN_FORMS | CONVOLUTIONS if for_hessian else PLAIN_FORMS):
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


PLAIN_FORMS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch._weight_norm: _weight_norm,
    F.hardsigmoid: _hardsigmoid,
    F.embedding_bag: plain_embedding_bag,
}


class _Forms(TorchFunctionMode):
    def __init__(self, forms: dict[Any, Any]) -> None:
        self._forms = forms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._forms.get(func, func)(*args, **(kwargs or {}))
