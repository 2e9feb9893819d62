"""Values that a module computes from its weights once, and keeps, as LeViT does in eval mode.

One that was made under `no_grad` hides those weights from autograd, and any would go stale if they
moved. A module's tensor counts as a cache if the module fills it again once it is cleared.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from gengap_fast.common.messages import listed

_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# What a module raises for an attribute that it cannot do without.
_NEEDED = (TypeError, AttributeError, LookupError, RuntimeError, ValueError, AssertionError)


class _Slot(NamedTuple):
    """An attribute or a buffer."""

    module: nn.Module
    holder: dict[str, Any]
    name: str
    value: Any

    def tensors(self) -> list[Tensor]:
        value = self.holder.get(self.name)
        values = tree_leaves(value) if isinstance(value, dict | list | tuple) else [value]
        return [
            tensor
            for tensor in values
            if type(tensor) is Tensor and tensor.is_floating_point() and tensor.numel()
        ]

    def clear(self) -> None:
        if hasattr(getattr(type(self.module), self.name, None), "attrname"):  # a cached_property
            self.holder.pop(self.name, None)
        else:
            is_container = type(self.value) in (dict, list)
            self.holder[self.name] = type(self.value)() if is_container else None

    def restore(self) -> None:
        self.holder[self.name] = self.value


class Caches:
    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._searched = False

    def clear(self) -> None:
        """Before each pass, which then computes them from the weights."""
        for slot in self._slots:
            slot.clear()

    def restore(self) -> None:
        for slot in self._slots:
            # One with a graph was filled during the call, and would stop the model being copied.
            had_graph = any(getattr(v, "requires_grad", False) for v in tree_leaves(slot.value))
            slot.clear() if had_graph else slot.restore()

    def search(
        self, model: nn.Module, parameters: Mapping[str, Tensor], run: Callable[[], Tensor]
    ) -> bool:
        """Once, after a first pass. `run` makes another, and gives its output.

        True if there are caches. Raises for one that cannot be made to show its weights.
        """
        if self._searched:
            return False
        self._searched = True
        names = {id(parameter): name for name, parameter in parameters.items()}
        if not (slots := list(_held(model, names))):
            return False
        with _Reads() as before:
            expected = run()
        for slot in slots:
            if not any(tensor in before for tensor in slot.tensors()):
                continue
            unread = [p for p in slot.module.parameters() if id(p) in names and p not in before]
            if slot.holder is slot.module._buffers and not unread:
                continue
            if hidden := self._hidden(slot, unread, run, expected):
                raise ValueError(
                    f"{listed(names[id(p)] for p in hidden)} reaches the output only through "
                    f"{type(slot.module).__name__}.{slot.name}, which was computed earlier, or "
                    "with no gradient. Have forward compute that from the weights, or leave them "
                    "out with params=."
                )
        return bool(self._slots)

    def _hidden(
        self, slot: _Slot, unread: list[nn.Parameter], run: Callable[[], Tensor], expected: Tensor
    ) -> list[nn.Parameter]:
        """The weights behind `slot`, unless it is no cache or can be refreshed."""
        held, is_fresh, read = slot.tensors(), False, []
        slot.clear()
        try:
            with contextlib.suppress(*_NEEDED), _Reads() as after:
                output = run()
                read = [parameter for parameter in unread if parameter in after]
                # Other outputs mean that the weights have moved since it was filled.
                is_fresh = any(tensor.requires_grad for tensor in slot.tensors()) and bool(
                    torch.dist(output.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0))
                    <= 100 * torch.finfo(output.dtype).eps * expected.nan_to_num(0, 0, 0).norm()
                )
            is_refilled = bool(slot.tensors())
        finally:
            slot.restore()
        if is_fresh:
            self._slots.append(slot)
            return []
        if is_refilled:
            return read
        if any(tensor.requires_grad for tensor in held):
            return []
        # It is filled elsewhere: by eval(), or once and for all.
        own = [p for p in unread if any(p is q for q in slot.module.parameters(recurse=False))]
        if type(slot.module).train is not nn.Module.train:
            return own
        return [p for p in own if any(p.numel() == tensor.numel() > 1 for tensor in held)]


def _held(model: nn.Module, chosen: Mapping[int, str]) -> Iterator[_Slot]:
    """The floating-point tensors of modules that have a chosen parameter in or under them."""
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        entries = [(vars(module), name) for name in vars(module) if name not in _MODULE_ATTRIBUTES]
        # torch's own buffers are statistics.
        if not type(module).__module__.startswith("torch.nn."):
            entries += [(module._buffers, name) for name in module._buffers]
        for holder, name in entries:
            slot = _Slot(module, holder, name, holder[name])
            if slot.tensors() and any(id(p) in chosen for p in module.parameters()):
                yield slot


class _Reads(TorchFunctionMode):
    """Holds the tensors whose values a pass has read."""

    def __init__(self) -> None:
        super().__init__()
        # They are kept alive, as an id may be given out again.
        self._read: dict[int, Tensor] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._read

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            values = tree_leaves((args, kwargs))
            self._read |= {id(value): value for value in values if isinstance(value, Tensor)}
        return result
