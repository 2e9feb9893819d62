"""Intercepts the calls in which a parameter meets a layer function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from gengap_fast.gradients.ownership import Layout
from gengap_fast.gradients.rules import RULES
from gengap_fast.gradients.rules.base import LayerCall


@dataclass(eq=False)
class Use:
    """One recorded call."""

    call: LayerCall
    weight: str | None  # the names of the parameters that it accounts for
    bias: str | None
    output: GradientEdge
    output_shape: torch.Size
    upstream: list[GradientEdge]  # of its other arguments
    input_version: int
    known_layout: Layout | None = None  # once it is certain

    @property
    def names(self) -> list[str]:
        return [name for name in (self.weight, self.bias) if name is not None]

    @property
    def rows(self) -> int:
        return self.call.input.shape[: self.call.row_axes].numel()

    def by_row(self, tensor: Tensor) -> Tensor:
        """The input, or the output's gradient, with one axis of rows."""
        return tensor.reshape(self.rows, *tensor.shape[self.call.row_axes :])


class Recorder(TorchFunctionMode):
    """Records the uses of `parameters`. It never changes what autograd saves for backward."""

    def __init__(self, parameters: Mapping[str, Tensor], copy_inputs: bool) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._copy_inputs = copy_inputs
        self.uses: list[Use] = []
        self.output_bytes = 0  # of all the tensors that were made

    def inputs_are_intact(self) -> bool:
        return all(use.call.input._version == use.input_version for use in self.uses)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        rule = RULES.get(func) if torch.is_grad_enabled() else None
        call = rule(*args, **kwargs) if rule else None
        if call is not None and self._covers(call):
            output: Any = self._record(call, func, args, kwargs)
        else:
            output = func(*args, **kwargs)
        for tensor in output if isinstance(output, tuple) else (output,):
            if type(tensor) is Tensor and _is_plain(tensor) and not tensor._is_view():
                self.output_bytes += tensor.nbytes
        return output

    def _covers(self, call: LayerCall) -> bool:
        has_parameter = id(call.weight) in self._names or id(call.bias) in self._names
        return has_parameter and _is_plain(call.input) and call.input.numel() > 0

    def _record(
        self,
        call: LayerCall,
        func: Callable[..., Tensor],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tensor:
        if self._copy_inputs:
            call.input = call.input.clone()
            if args:
                args = (call.input, *args[1:])
            else:
                kwargs = {**kwargs, "input": call.input}
        output = func(*args, **kwargs)
        if output._is_view():
            # An in-place operation on a view would cut its edge out of the graph.
            output = output.clone()
        weight, bias = (self._names.get(id(tensor)) for tensor in (call.weight, call.bias))
        others = [call.input, None if weight else call.weight, None if bias else call.bias]
        upstream = [get_gradient_edge(t) for t in others if t is not None and t.requires_grad]
        edge, version = get_gradient_edge(output), call.input._version
        self.uses.append(Use(call, weight, bias, edge, output.shape, upstream, version))
        return output


def _is_plain(tensor: Tensor) -> bool:
    """Not sparse or nested, and not a wrapper that vmap or the like has put round the values."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)
