"""Walks the autograd graph to prove that the recorded calls account for a parameter."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gengap_fast.gradients.capture.uses import Use
from gengap_fast.gradients.model.graph import routing


class Coverage:
    """Finds parameters that a backward pass reaches even if it jumps over each recorded call.

    A parameter that is reached all the same has a use that was not recorded.
    """

    def __init__(self, uses: Sequence[Use], parameters: Mapping[str, Tensor]) -> None:
        self._jumps = {(use.output.node, use.output.output_nr): use for use in uses}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._seen: set[tuple[Any, int]] = set()
        self.reached: set[Use] = set()
        self.missed: set[str] = set()

    def walk(self, root: Tensor) -> tuple[Hashable, ...]:
        """Extends the walk from `root`. Returns the `routing` of each newly met operation."""
        operations = []
        pending: list[Any] = [get_gradient_edge(root)[:2]] if root.requires_grad else []
        while pending:
            edge = pending.pop()
            node = edge[0]
            if node is None or edge in self._seen:
                continue
            self._seen.add(edge)
            if use := self._jumps.get(edge):
                self.reached.add(use)
                pending += [upstream[:2] for upstream in use.upstream]
                continue
            if name := self._names.get(id(getattr(node, "variable", None))):
                self.missed.add(name)
            pending += node.next_functions
            # An operation on parameters alone, such as an embedding, has no rows beneath it.
            if any(below and not hasattr(below, "variable") for below, _ in node.next_functions):
                operations.append(routing(node, len(root)))
        return tuple(operations)
