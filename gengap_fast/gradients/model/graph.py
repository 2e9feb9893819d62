"""What the operations in an autograd graph are, and what they may do to rows."""

import contextlib
import contextvars
import functools
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils.checkpoint import CheckpointFunction

from gengap_fast.common.messages import Refusal

Edge = tuple[Any, int]  # a node, and which of its outputs

# Operations that move values by shape alone. Indexing, sorting and anything unknown might send a
# row to another example's loss on one batch and not on the next.
_ROUTED_BY_SHAPE = frozenset(
    """
    Alias Clone ToCopy View UnsafeView ReshapeAlias T Transpose Permute Squeeze Unsqueeze Expand
    Repeat Cat Stack Unbind Add Sub Rsub Mul Div Neg Pow Exp Log Sqrt Rsqrt Abs Sin Cos Erf Clamp
    ClampMin Relu LeakyRelu PreluKernel Threshold Hardtanh Hardswish Hardsigmoid Elu Celu Gelu Silu
    Mish Sigmoid LogSigmoid Softplus Tanh Softmax SafeSoftmax LogSoftmax MaskedFill Where Mean Sum
    Var LinalgVectorNorm Convolution NativeBatchNorm CudnnBatchNorm NativeLayerNorm NativeGroupNorm
    FusedRmsNorm MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D
    AdaptiveMaxPool2D ConstantPadNd ReflectionPad1D ReflectionPad2D ReplicationPad2D
    UpsampleNearest2D UpsampleBilinear2D
    """.split()  # noqa: SIM905
)
# These also route by shape alone, for as long as the listed arguments stay the same.
_CUTS = {
    "AsStrided": ("stride", "storage_offset"),
    "Roll": ("dims", "shifts"),
    "Select": ("dim", "index"),
    "Slice": ("dim", "start", "end", "step"),
    "Split": ("dim", "split_size"),
    "SplitWithSizes": ("dim", "split_sizes"),
}
_LARGE_BYTES = 1 << 20
_REENTRANT = (
    "The model uses reentrant activation checkpointing, which hides its parameters from "
    "autograd.grad. Pass use_reentrant=False to checkpoint(), or turn it off."
)


def operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def routing(node: Any, examples: int) -> Hashable:
    """A key that is equal for nodes that move rows alike. None if values may decide that."""
    name = operation(node)
    if name in _ROUTED_BY_SHAPE:
        return name
    if name in _CUTS:
        return name, *(getattr(node, f"_saved_{argument}") for argument in _CUTS[name])
    is_layer = name in ("Mm", "Addmm") and _is_parameter(node.next_functions[-1][0])
    if is_layer or name in ("Bmm", "Baddbmm") or name.startswith("ScaledDotProduct"):
        # These mix values under one index of the first axis, and never across it.
        share, remainder = divmod(node._input_metadata[0].shape[0], examples)
        return None if remainder else (name, share)
    return None


def is_routed_by_shape(routings: Sequence[Hashable]) -> bool:
    return None not in routings


def follows_by_shape(tensor: Tensor, source: Tensor) -> bool:
    """Whether `tensor` is made from `source` alone, with its rows in places that no value moves."""
    node = tensor.grad_fn
    while node is not None and node is not source.grad_fn:
        below = [child for child, _ in node.next_functions if child is not None]
        if len(below) != 1 or routing(node, len(source)) is None:
            return False
        node = below[0]
    return node is not None


def _is_parameter(node: Any) -> bool:
    """Whether `node` is a parameter, maybe transposed or cast, or a constant (no node)."""
    while node is not None and operation(node) in ("T", "ToCopy"):
        node = node.next_functions[0][0]
    return node is None or hasattr(node, "variable")


def nodes_under(roots: Iterable[Tensor]) -> set[Any]:
    seen, pending = set(), [root.grad_fn for root in roots]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            pending += [below for below, _ in node.next_functions]
    return seen


def has_custom_backward(root: Tensor) -> bool:
    return any(isinstance(node, BackwardCFunction) for node in nodes_under([root]))


def prepare_backward(root: Tensor) -> None:
    """Refuses or mends the operations under `root` whose backward pass would be wrong."""
    for node in nodes_under([root]):
        name = operation(node)
        if name == "CheckpointFunction":
            raise Refusal(_REENTRANT)
        if name.startswith("NativeBatchNorm"):
            node.register_prehook(_with_plain_strides)


def measured_gradients(
    scalar: Tensor, parameters: Mapping[str, Tensor], measure: Callable[[str, Tensor], Tensor]
) -> dict[str, Tensor]:
    """`measure` of each gradient that there is. A large one is let go as soon as it is made."""
    if not scalar.requires_grad:
        return {}
    prepare_backward(scalar)
    found: dict[str, Tensor] = {}
    # A GPU's backward pass runs in other threads.
    variables = contextvars.copy_context()

    def take(name: str, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or gradient.layout != torch.strided:
            return None
        found[name] = variables.copy().run(measure, name, gradient)
        return gradient.new_empty(()).expand(gradient.shape)

    with contextlib.ExitStack() as stack:
        for name, parameter in parameters.items():
            if parameter.nbytes >= _LARGE_BYTES:
                stack.enter_context(parameter.register_hook(functools.partial(take, name)))
        # The graph is retained, as the model may keep a part of it between passes.
        wanted = list(parameters.values())
        parts = torch.autograd.grad(scalar, wanted, retain_graph=True, allow_unused=True)
    rest = ((k, part) for k, part in zip(parameters, parts, strict=True) if k not in found)
    return found | {name: measure(name, part) for name, part in rest if part is not None}


def refuse_inside_reentrant_checkpoint() -> None:
    """Raises inside a reentrant checkpoint, which may leave no node in the graph to find."""
    inside = CheckpointFunction.forward.__code__
    if any(frame.f_code is inside for frame, _ in traceback.walk_stack(sys._getframe())):
        raise Refusal(_REENTRANT)


def _with_plain_strides(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Copies one example's transposed gradient, which CPU batch and instance norm misread."""
    first, *others = gradients
    if first is not None and len(first) == 1 and first.stride(0) != first.numel():
        first = first.clone(memory_format=torch.contiguous_format)
    return first, *others
