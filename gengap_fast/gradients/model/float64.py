"""Runs a model wholly in float64, also where its code asks for float32."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.memory import require_room
from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.gradients.model.depthwise import conv2d


def float64_copy(model: nn.Module) -> nn.Module:
    parameters = list(model.parameters())
    # The weights, those after a step, and two gradients.
    size = 4 * 8 * sum(parameter.numel() for parameter in parameters)
    advice = "Leave out lr= for the limit of small steps."
    require_room("Stepping on a float64 copy", size, parameters[0].device, advice)
    with torch.inference_mode(False):
        return copy_of(model).double()


class InFloat64(TorchFunctionMode):
    """A mode that widens float32 to float64, and raises if one of `originals` is used.

    `originals` are the parameters of the model that was copied.
    """

    def __init__(self, originals: Mapping[str, Tensor] | None = None) -> None:
        super().__init__()
        self._originals = {id(tensor): name for name, tensor in (originals or {}).items()}
        self._widened: list[weakref.ref[Tensor]] = []

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        # A widened tensor that outlives the pass with no graph is the user's, so narrow it again.
        for tensor in (found() for found in self._widened):
            if tensor is not None and tensor.grad_fn is None:
                tensor.data = tensor.data.float()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func, kept, is_writing = _treatment(func)
        if is_writing:
            self._widen_target(*args, *(kwargs or {}).values())
        wide = {key: _widened(value) for key, value in kwargs.items()} if kwargs else {}
        result = func(*args[:kept], *map(_widened, args[kept:]), **wide)
        if (
            self._originals
            and isinstance(result, Tensor | tuple)
            and type(result) is not torch.Size
        ):
            self._require_copies((*args, *kwargs.values()) if kwargs else args)
        # Results in the default dtype are widened here, as that setting is process-wide.
        return _widened(result) if isinstance(result, Tensor) and not kept else result

    def _require_copies(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, list | tuple):
                self._require_copies(value)
            elif used := self._originals.get(id(value)):
                raise Refusal(
                    f"Real steps move a copy of the model, but {used!r} of the original is "
                    "still used, by a lambda or other closure in the model, forward= or "
                    "loss=. Make it a method, or use the model that forward= is given."
                )

    def _widen_target(self, target: Any = None, *sources: Any) -> None:
        """Widens a float32 tensor before float64 is written to it, which would round.

        `torch.Tensor(n, d)` makes such tensors without passing through any mode.
        """
        if not isinstance(target, Tensor) or target.dtype != torch.float32:
            return
        if not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in sources):
            return
        if target._is_view():
            raise Refusal(
                "This call runs the model in float64, and the model writes into a part of a "
                "float32 tensor. Make that with x.new_empty(...) in place of torch.Tensor(...)."
            )
        target.data = target.data.double()
        self._widened = [*(one for one in self._widened if one() is not None), weakref.ref(target)]


@functools.lru_cache(4096)
def _treatment(func: Any) -> tuple[Any, int, bool]:
    """What to call, how many first arguments stay as they are, and whether it writes to one."""
    name = getattr(func, "__name__", "")
    # The first argument of these is written to, or only asked about.
    kept = int(name.endswith("_") or func in (Tensor.to, Tensor.numpy, Tensor.view))
    is_writing = func is Tensor.__setitem__ or (name.endswith("_") and not name.endswith("__"))
    return {Tensor.float: Tensor.double, F.conv2d: conv2d}.get(func, func), kept, is_writing


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double() if value.dtype == torch.float32 else value
    return torch.float64 if value is torch.float32 else value
