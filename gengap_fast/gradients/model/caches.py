"""Values that a module computes from its weights once, and keeps, as LeViT does in eval mode.

One that was made under `no_grad` hides those weights from autograd, and any would go stale if they
moved. A module's tensor counts as a cache if the module fills it again once it is cleared.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from gengap_fast.common import tolerances
from gengap_fast.gradients.model.graph import nodes_under
from gengap_fast.gradients.model.hidden_weights import Reads, refusal, require_none_hidden
from gengap_fast.gradients.model.protection import MODULE_ATTRIBUTES

# What a module raises for an attribute that it cannot do without.
_NEEDED = (TypeError, AttributeError, LookupError, RuntimeError, ValueError, AssertionError)


class _Slot(NamedTuple):
    """A module's attribute or buffer that may be a cache."""

    module: nn.Module
    holder: dict[str, Any]
    name: str
    value: Any

    def is_filled(self, with_graph: bool = False) -> bool:
        return any(t.requires_grad or not with_graph for t in _floats(self.holder.get(self.name)))

    def clear(self) -> None:
        if isinstance(self.value, bool):  # a flag that says whether the cache is ready
            self.holder[self.name] = not self.value
        elif hasattr(getattr(type(self.module), self.name, None), "attrname"):  # a cached_property
            self.holder.pop(self.name, None)
        else:
            is_container = type(self.value) in (dict, list)
            self.holder[self.name] = type(self.value)() if is_container else None

    def flags(self) -> list["_Slot"]:
        slots = (_Slot(self.module, holder, k, holder[k]) for holder, k in _entries(self.module))
        return [slot for slot in slots if type(slot.value) is bool]

    def restore(self) -> None:
        self.holder[self.name] = self.value


class Caches:
    def __init__(self) -> None:
        self._slots: list[_Slot] = []
        self._before: dict[nn.Module, dict[str, Any]] = {}
        self._searched = False

    def clear(self) -> None:
        """Empties the known caches, so that the next pass computes them from the weights."""
        for slot in self._slots:
            slot.clear()

    def restore(self) -> None:
        for slot in self._slots:
            if slot.name in (before := self._before.get(slot.module, {})):
                slot.holder[slot.name] = before[slot.name]
            else:
                slot.holder.pop(slot.name, None)

    def note(self, model: nn.Module) -> None:
        """Saves the modules' attributes before the first pass, which may fill caches."""
        for module in () if self._before else model.modules():
            values = {name: holder[name] for holder, name in _entries(module)}
            self._before[module] = {
                k: v.copy() if type(v) in (dict, list) else v for k, v in values.items()
            }

    def search(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        output: Tensor,
        run: Callable[[], Tensor],
    ) -> bool:
        """Looks for caches, once, and returns True if it finds any. Raises if weights stay hidden.

        `output` comes from an earlier forward pass, and `run` makes another.
        """
        if self._searched:
            return False
        self._searched = True
        chosen = set(map(id, parameters.values()))
        slots = [s for s in _held(model) if not chosen.isdisjoint(map(id, s.module.parameters()))]
        reached = {id(getattr(node, "variable", None)) for node in nodes_under([output])}
        if chosen <= reached:
            slots = [slot for slot in slots if slot.holder is not slot.module._buffers]
            if not slots:
                return False
        with Reads() as before:
            expected = run().detach()
        unread = {name: p for name, p in parameters.items() if p not in before}
        for slot in slots:
            if not any(tensor in before for tensor in _floats(slot.value)):
                continue
            own = set(map(id, slot.module.parameters()))
            flags = slot.flags() if not own.isdisjoint(map(id, unread.values())) else []
            for group in ([slot], *([slot, flag] for flag in flags)):
                if (shown := self._refresh(group, unread, run, expected)) is not None:
                    unread = {name: p for name, p in unread.items() if name not in shown}
                    break
        require_none_hidden(model, unread, before)
        return bool(self._slots)

    def _refresh(
        self,
        group: list[_Slot],
        unread: Mapping[str, Tensor],
        run: Callable[[], Tensor],
        expected: Tensor,
    ) -> list[str] | None:
        """Clears a slot and its flag, and reruns. Gives newly read weights, or None if no cache."""
        slot = group[0]
        for member in group:
            member.clear()
        try:
            with Reads() as after:
                output = run().detach()
            is_refilled, has_graph = slot.is_filled(), slot.is_filled(with_graph=True)
        except _NEEDED:
            return None
        finally:
            for member in group:
                member.restore()
        shown = [name for name, parameter in unread.items() if parameter in after]
        output, expected = (side.nan_to_num(0, 0, 0) for side in (output, expected))
        # Other outputs mean that the weights have moved since it was filled.
        tolerance = tolerances.RERUN.of(output.dtype) * expected.norm()
        if has_graph and output.shape == expected.shape and output.dist(expected) <= tolerance:
            self._slots += group
            return shown
        if is_refilled and shown:
            raise refusal(shown, f"{type(slot.module).__name__}.{slot.name}")
        return None


def _floats(value: Any) -> list[Tensor]:
    values = tree_leaves(value) if isinstance(value, dict | list | tuple) else [value]
    return [v for v in values if type(v) is Tensor and v.is_floating_point() and v.numel()]


def _entries(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """A module's custom attributes and buffers. Buffers of torch.nn layers are not caches."""
    if isinstance(module, torch.jit.ScriptModule):
        return []
    entries = [(vars(module), name) for name in vars(module) if name not in MODULE_ATTRIBUTES]
    if not type(module).__module__.startswith("torch.nn."):
        entries += [(module._buffers, name) for name in module._buffers]
    return entries


def _held(model: nn.Module) -> Iterator[_Slot]:
    """The attributes and buffers that hold floating-point tensors."""
    for module in model.modules():
        for holder, name in _entries(module):
            if _floats(holder[name]):
                yield _Slot(module, holder, name, holder[name])
