"""Tells tensors that come from the data from those made of parameters and constants alone.

Only speed rests on the marks of data, which a trip through NumPy or TorchScript loses. What an
operand accounts for is read from the autograd graph.
"""

import weakref
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gengap_fast.gradients.capture.uses import Operand, Use, View
from gengap_fast.gradients.model.graph import Edge, operation

_VIEWS = frozenset(
    """
    Alias T Transpose Permute View Slice Split SplitWithSizes Squeeze Unsqueeze ReshapeAlias
    Select Unbind
    """.split()  # noqa: SIM905
)


class Origins:
    def __init__(self, parameters: Mapping[str, Tensor], slow: Collection[str]) -> None:
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._slow = slow
        self._data: dict[int, weakref.ref[Tensor]] = {}
        self.outputs: set[Edge] = set()  # of the uses whose rows are the examples'
        self.lookups: dict[Edge, Use] = {}

    def mark_as_data(self, tensor: Tensor) -> None:
        if id(tensor) not in self._names:
            self._data[id(tensor)] = weakref.ref(tensor)

    def is_chosen(self, tensor: Tensor) -> bool:
        return id(tensor) in self._names

    def is_data(self, tensor: Tensor) -> bool:
        # The weak reference is checked too, as Python may have reused the id.
        return (marked := self._data.get(id(tensor))) is not None and marked() is tensor

    def operand(self, tensor: Any) -> Operand | None:
        """`tensor` as an `Operand`. None for data, or if none of its parameters is fast-path."""
        if not isinstance(tensor, Tensor) or not tensor.requires_grad or self.is_data(tensor):
            return None
        if name := self._names.get(id(tensor)):
            return None if name in self._slow else _operand(tensor, (name,), (), View(name))
        if tensor.grad_fn is None or not tensor.is_floating_point():
            return None
        leaves: dict[str, None] = {}
        lookups, operations, seen = [], set(), set()
        pending: list[Any] = [get_gradient_edge(tensor)[:2]]
        while pending:
            edge = pending.pop()
            if (node := edge[0]) is None or edge in seen:
                continue
            seen.add(edge)
            if edge in self.outputs:
                return None
            if edge in self.lookups:
                lookups.append(self.lookups[edge])
            elif not hasattr(node, "variable"):
                operations.add(operation(node))
                pending += node.next_functions
            elif name := self._names.get(id(node.variable)):
                leaves[name] = None
        view = None
        if len(leaves) == 1 and not lookups and operations <= _VIEWS:
            view = self._view(tensor, *leaves)
        found = _operand(tensor, tuple(leaves), tuple(lookups), view)
        return None if all(name in self._slow for name in found.names) else found

    def _view(self, tensor: Tensor, name: str) -> View | None:
        parameter = self._parameters[name]
        if not parameter.is_contiguous() or not tensor.numel():
            return None
        transposed = not tensor.is_contiguous()
        is_whole = tensor.numel() == parameter.numel()
        if transposed and not (2 <= tensor.ndim <= 2 + is_whole and tensor.mT.is_contiguous()):
            return None
        if is_whole:
            return View(name, transposed)
        block = tensor.shape[::-1] if transposed else tensor.shape
        offset = tensor.storage_offset() - parameter.storage_offset()
        if tensor.ndim < parameter.ndim:
            (number, start), (count, rest) = (
                divmod(int(size), tensor.numel()) for size in (offset, parameter.numel())
            )
            return None if start or rest else View(name, transposed, member=(number, count))
        before, remainder = divmod(int(offset), parameter[0].numel())
        if remainder or len(block) != parameter.ndim or block[1:] != parameter.shape[1:]:
            return None
        return View(name, transposed, (before, len(parameter) - before - block[0]))


def _operand(
    tensor: Tensor, leaves: tuple[str, ...], lookups: tuple[Use, ...], view: View | None
) -> Operand:
    edge = None if tensor.is_leaf else get_gradient_edge(tensor)
    return Operand(edge, tensor.shape, tensor.dtype, tensor.device, leaves, lookups, view)
