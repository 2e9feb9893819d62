"""Functions that hide linear maps, written out as calls that have a rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.capture.expansions import recurrent, stacks
from gengap_fast.gradients.capture.expansions.bags import embedding_bag
from gengap_fast.gradients.capture.expansions.einsum import einsum

# An expansion takes a `Host` and then the function's arguments. It returns the function's result,
# or None to let the original function run.
Expansion = Callable[..., Any]


def addcmul(_: Any, input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: float = 1) -> Tensor:
    return torch.add(input, tensor1 * tensor2, alpha=value)


EXPANSIONS: dict[Any, Expansion] = {
    F.embedding_bag: embedding_bag,
    torch.einsum: einsum,
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], stacks.matmul),
    **dict.fromkeys([torch.bmm, Tensor.bmm], stacks.bmm),
    **dict.fromkeys([torch.baddbmm, Tensor.baddbmm], stacks.baddbmm),
    **dict.fromkeys([torch.addcmul, Tensor.addcmul], addcmul),
    torch._grouped_mm: stacks.grouped_mm,
}
for _name, _cell in recurrent.CELLS.items():
    EXPANSIONS[getattr(torch, _name)] = functools.partial(recurrent.layers, _cell)
    EXPANSIONS[getattr(torch, f"{_name}_cell")] = functools.partial(recurrent.one_step, _cell)
