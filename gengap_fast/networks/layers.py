"""Runs a model in float64, intercepting its linear and convolutional layers.

Layers are found by their calls, so it does not matter how a model is written. A bias or an
eval-mode batch norm that follows a layer directly is part of it.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, ModelRunner, Prediction

_CONVOLUTIONS = (torch.conv1d, torch.conv2d, torch.conv3d)
_PRODUCTS = frozenset({"matmul", "mm"})
_TURNS = frozenset({"t", "transpose", "permute"})


class NotHomogeneousError(Refusal):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model is not a homogeneous chain of layers: {reason}")


@dataclass(frozen=True)
class ChainLayer:
    """A linear or convolutional layer, in float64, with batch norm folded in.

    The weight's first axis is that of the outputs.
    """

    name: str
    function: Callable[[Tensor, Tensor, Tensor | None], Tensor]
    weight: Tensor
    bias: Tensor | None
    input_shape: tuple[int, ...]
    output_shape: tuple[int, ...] = ()
    has_batch_norm: bool = False

    @property
    def kernel_area(self) -> int:
        return math.prod(self.weight.shape[2:])

    @property
    def channel_axis(self) -> int:
        """The axis of the layer's output that holds its channels."""
        return len(self.output_shape) - max(1, self.weight.ndim - 1)


class FunctionCall(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        """The operation's name, which is the same for a function, its method and in-place form."""
        name: str = getattr(self.function, "__name__", "?")
        if name == "__get__":
            name = getattr(self.function.__self__, "__name__", name)  # type: ignore[attr-defined]
        return name.strip("_")

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return (
            self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)
        )


class Affine(NamedTuple):
    """A scale and a shift for each output of a layer."""

    scale: Tensor | None
    shift: Tensor


# From a layer's number and input to its output.
Produce = Callable[[int, Tensor], Tensor]
# Makes any other call, given how many layers have run.
Perform = Callable[[int, FunctionCall], Any]


def read_layers(
    runner: ModelRunner, parameters: Mapping[str, Tensor], batch: Batch
) -> tuple[list[ChainLayer], Prediction]:
    """Runs the model once to find its layers.

    It must be in eval mode, and all its weights must require gradients.
    """
    scripted = (m for m in runner.model.modules() if isinstance(m, torch.jit.ScriptModule))
    if any(list(module.parameters()) for module in scripted):
        raise NotHomogeneousError("TorchScript hides its layers. Pass the model as Python runs it.")
    # The first call may run the model to find its inputs' dtypes, which the chain must not see.
    runner.inputs(batch, False)
    with _as_a_chain(runner, batch), _Chain(parameters, None, None, perform_plainly) as chain:
        prediction = runner.predict(batch)
    return chain.layers, prediction


def run_layers(
    context: CallContext,
    batch: Batch,
    layers: Sequence[ChainLayer],
    produce: Produce,
    perform: Perform,
) -> Prediction:
    with (
        _as_a_chain(context.runner, batch),
        _Chain(context.parameters, layers, produce, perform) as chain,
    ):
        prediction = context.runner.predict(batch)
    if len(chain.layers) != len(layers):
        raise NotHomogeneousError("which layers run depends on the data.")
    return prediction


@contextlib.contextmanager
def _as_a_chain(runner: ModelRunner, batch: Batch) -> Iterator[None]:
    """Runs in float64. A model that fails only here is no chain."""
    try:
        with InFloat64():
            yield
    except (Refusal, torch.OutOfMemoryError):
        raise
    except USER_CODE_ERRORS as error:
        runner.predict(batch)
        raise NotHomogeneousError(
            "it does not run with other values in place of its layers' outputs, as recurrent "
            f"layers and routed experts do not ({str(error).partition(chr(10))[0]})."
        ) from error


def perform_plainly(layers_run: int, call: FunctionCall) -> Any:
    return call.function(*call.args, **call.kwargs)


class _Chain(TorchFunctionMode):
    """Intercepts a model's layer calls.

    With no `known` layers, it runs the model unchanged and records them. Otherwise `produce` gives
    their outputs.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        known: Sequence[ChainLayer] | None,
        produce: Produce | None,
        perform: Perform,
    ) -> None:
        super().__init__()
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._known, self._produce, self._perform = known, produce, perform
        self.layers: list[ChainLayer] = []
        # The last layer's output, until something else reads it.
        self._untouched: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, output = FunctionCall(func, args, kwargs or {}), self._untouched
        if call.name in _TURNS and args and _is_parameter(args[0]):
            # If converted to float64 first, the parameter's view would be of a copy, with no name.
            with torch._C.DisableTorchFunction():
                return perform_plainly(0, call)
        # Reading is done in float64 already, so it need not pay for interception.
        with torch._C.DisableTorchFunction() if self._known is None else contextlib.nullcontext():
            if parts := _layer_parts(call):
                self._untouched = self._run_layer(*parts)
                return self._untouched
            if output is not None and (affine := _affine_part(call, output, self.layers[-1])):
                if self._known is None:
                    self._untouched = self._fold(output, affine, call)
                return self._untouched
        result = self._perform(len(self.layers), call)
        reads_output = any(value is output for value in (*args, *call.kwargs.values()))
        if reads_output and isinstance(result, Tensor) and not is_idle_dropout(call):
            self._untouched = None
        return result

    def _run_layer(
        self, function: Callable[..., Tensor], inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        index, inputs = len(self.layers), inputs.double()
        source = weight if weight._base is None or id(weight) in self._names else weight._base
        name = self._names.get(id(source), f"layer {index + 1}")
        if self._known is not None and self._produce is not None:
            if index == len(self._known) or self._known[index].name != name:
                raise NotHomogeneousError("which layers run depends on the data.")
            self.layers.append(replace(self._known[index], input_shape=tuple(inputs.shape)))
            output = self._produce(index, inputs)
        else:
            wide = weight.detach().double()
            bias = None if bias is None else bias.detach().double()
            self.layers.append(ChainLayer(name, function, wide, bias, tuple(inputs.shape)))
            output = function(inputs, wide, bias)
        self.layers[-1] = replace(self.layers[-1], output_shape=tuple(output.shape))
        return output

    def _fold(self, output: Tensor, affine: Affine, call: FunctionCall) -> Tensor:
        layer, (scale, shift) = self.layers[-1], affine
        by_channel = -1, *(1,) * (output.ndim - layer.channel_axis - 1)
        if scale is not None:
            weight = layer.weight * scale.view(-1, *(1,) * (layer.weight.ndim - 1))
            bias = None if layer.bias is None else layer.bias * scale
            layer = replace(layer, weight=weight, bias=bias, has_batch_norm=True)
            output = output * scale.view(by_channel)
        self.layers[-1] = replace(layer, bias=shift if layer.bias is None else layer.bias + shift)
        shift = shift.view(by_channel)
        return output.add_(shift) if call.function is Tensor.add_ else output + shift


def is_idle_dropout(call: FunctionCall) -> bool:
    return "dropout" in call.name and not call.argument(2, "training", call.kwargs.get("train"))


def _layer_parts(
    call: FunctionCall,
) -> tuple[Callable[..., Tensor], Tensor, Tensor, Tensor | None] | None:
    """The function, input, weight and bias, if the call is a layer's."""
    if call.function is F.linear or call.function in _CONVOLUTIONS:
        inputs, weight, bias = map(call.argument, range(3), ("input", "weight", "bias"))
        # A filter that is a buffer is no layer.
        if not weight.requires_grad or weight.ndim < 2:
            return None
        options = {k: v for k, v in call.kwargs.items() if k not in ("input", "weight", "bias")}
        return (
            functools.partial(_with_options, call.function, call.args[3:], options),
            inputs,
            weight,
            bias,
        )
    if call.name in _PRODUCTS and len(call.args) == 2:
        inputs, weight = call.args
        if _is_parameter(weight) and weight.ndim == 2 and not _is_parameter(inputs):
            return F.linear, inputs, weight.T, None
    if call.name == "addmm" and len(call.args) == 3 and not call.kwargs:
        bias, inputs, weight = call.args
        if _is_parameter(weight) and _is_parameter(bias) and bias.shape == weight.shape[1:]:
            return F.linear, inputs, weight.T, bias
    return None


def _with_options(
    function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any], *operands: Any
) -> Tensor:
    return function(*operands, *args, **kwargs)


def _affine_part(call: FunctionCall, output: Tensor, layer: ChainLayer) -> Affine | None:
    if call.function is F.batch_norm and call.argument(0, "input") is output:
        if call.argument(5, "training") or layer.channel_axis != 1:
            return None
        scale, shift = _batch_norm_scale(call), call.argument(4, "bias")
        centre = call.argument(1, "running_mean").detach().double() * scale
        return Affine(scale, (0 if shift is None else shift.detach().double()) - centre)
    if call.name == "add" and len(call.args) == 2 and not call.kwargs:
        first, second = call.args
        bias = second if first is output else first if second is output else None
        if bias is not None and _is_parameter(bias) and bias.ndim <= output.ndim:
            channels, shape = len(layer.weight), (1,) * (output.ndim - bias.ndim) + bias.shape
            if bias.numel() in (1, shape[layer.channel_axis]):
                return Affine(None, bias.detach().double().flatten().expand(channels))
    return None


def _batch_norm_scale(call: FunctionCall) -> Tensor:
    variance: Tensor = call.argument(2, "running_var").detach().double()
    scale: Tensor = (variance + call.argument(7, "eps", 1e-5)).rsqrt()
    gain: Tensor | None = call.argument(3, "weight")
    return scale if gain is None else scale * gain.detach().double()


def _is_parameter(value: Any) -> bool:
    """Whether `value` is a parameter or a view of one."""
    return isinstance(value, nn.Parameter) or isinstance(getattr(value, "_base", 0), nn.Parameter)
