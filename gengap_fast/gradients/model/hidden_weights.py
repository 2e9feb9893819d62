"""Refuses a weight that affects the output only through a value that was computed earlier.

Autograd would give it a gradient of zero, as it rightly does to one that is simply unused.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gengap_fast.common.lazy import Lazy
from gengap_fast.common.messages import Refusal, listed
from gengap_fast.ecosystems.peft import merged_parameters
from gengap_fast.gradients.model.state import evaluating

# Unrelated tensors of this size correlate so well once in several thousand times.
_LEAST_SIZE, _LIKENESS = 16, 0.8


class Reads(TorchFunctionMode):
    """Holds the tensors whose values have been read, and those that were made meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        # They are kept alive, as an id may be given out again.
        self.tensors: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self.tensors

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_read = isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size)
        if is_read and func is not Tensor.requires_grad_:
            values = tree_leaves((args, kwargs))
            self.tensors |= {id(value): value for value in values if isinstance(value, Tensor)}
            results = result if isinstance(result, tuple) else (result,)
            self.made |= {id(one): one for one in results if id(one) not in self.tensors}
        return result


def refusal(names: Iterable[str], holder: str) -> Refusal:
    return Refusal(
        f"{listed(names)} reaches the output only through {holder}, which was computed earlier or "
        "with no gradient. Have forward compute that from the weights (for an adapter, unmerge "
        "it), or leave them out with params=."
    )


def require_none_hidden(model: nn.Module, unread: Mapping[str, Tensor], read: Reads) -> None:
    """Raises if an `unread` parameter affects the output. `read` is what a pass did read."""
    if not unread:
        return
    adapters = merged_parameters(model)
    if names := [name for name, parameter in unread.items() if id(parameter) in adapters]:
        raise refusal(names, "a merged weight")
    if any(type(module).train is not nn.Module.train for module in model.modules()):
        with evaluating(model, ()) as guard, guard, Reads() as switching:
            model.train()
            model.eval()
        if names := [name for name, parameter in unread.items() if parameter in switching]:
            raise refusal(names, "a value that eval() makes")
    weights = {
        p.data_ptr()
        for p in model.parameters()
        if p.layout == torch.strided and not isinstance(p, Lazy)
    }
    constants = [
        tensor
        for tensor in read.tensors.values()
        if id(tensor) not in read.made
        if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.requires_grad
        if tensor.layout == torch.strided and not tensor.is_nested
        if torch._C._has_storage(tensor) and tensor.data_ptr() not in weights
    ]
    if names := [k for k, p in unread.items() if any(_resembles(c, p) for c in constants)]:
        raise refusal(names, "a stored tensor that resembles it")


def _resembles(constant: Tensor, parameter: Tensor) -> bool:
    """Whether `constant` looks like a normalized, masked, quantized or transposed `parameter`."""
    if not constant.numel() == parameter.numel() >= _LEAST_SIZE:
        return False
    forms = [parameter.detach(), *([parameter.detach().T] if parameter.ndim == 2 else [])]
    pairs = (torch.stack([form.flatten().to(constant), constant.flatten()]) for form in forms)
    return any(torch.corrcoef(pair.float())[0, 1] > _LIKENESS for pair in pairs)
