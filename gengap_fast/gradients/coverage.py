"""Walks the autograd graph to prove that the recorded calls account for a parameter."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gengap_fast.gradients.recorder import Use

# Operations that move values by shape alone. Indexing, sorting, a matrix product and anything
# unknown might send a row to another example's loss on one batch and not on the next.
_ROUTED_BY_SHAPE = frozenset(
    """
    Alias Clone ToCopy View UnsafeView ReshapeAlias T Transpose Permute Squeeze
    Unsqueeze Expand Cat Add Sub Rsub Mul Div Neg Pow Exp Log Sqrt Rsqrt Abs Sin Cos Clamp ClampMin
    Relu LeakyRelu PreluKernel Threshold Hardtanh Hardswish Hardsigmoid Elu Celu Gelu Silu Mish
    Sigmoid LogSigmoid Softplus Tanh Softmax LogSoftmax Mean Sum Convolution
    NativeBatchNorm CudnnBatchNorm NativeLayerNorm NativeGroupNorm MaxPool2DWithIndices
    MaxPool3DWithIndices AvgPool2D AvgPool3D AdaptiveAvgPool2D AdaptiveMaxPool2D ConstantPadNd
    ReflectionPad1D ReflectionPad2D ReplicationPad2D UpsampleNearest2D UpsampleBilinear2D
    """.split()  # noqa: SIM905
)


class Coverage:
    """What a backward pass would meet, if it jumped over each recorded call to its input.

    A parameter that is reached all the same has a use that was not recorded.
    """

    def __init__(self, uses: Sequence[Use], parameters: Mapping[str, Tensor]) -> None:
        self._jumps = {(use.output.node, use.output.output_nr): use for use in uses}
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._seen: set[tuple[Any, int]] = set()
        self.reached: set[Use] = set()
        self.missed: set[str] = set()

    def walk(self, root: Tensor) -> tuple[str, ...]:
        """Goes on from `root`. Returns the operations that were newly met."""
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
                operations.append(_operation(node))
        return tuple(operations)


def prepare_backward(root: Tensor) -> None:
    """Refuses or mends the operations under `root` whose backward pass would be wrong."""
    seen, pending = set(), [root.grad_fn]
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [below for below, _ in node.next_functions]
        operation = _operation(node)
        if operation == "CheckpointFunction":
            raise ValueError(
                "The model uses reentrant activation checkpointing, which hides its parameters "
                "from autograd.grad. Pass use_reentrant=False to checkpoint(), or turn it off."
            )
        if operation.startswith("NativeBatchNorm"):
            node.register_prehook(_with_plain_strides)


def _with_plain_strides(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """On a CPU, torch's batch and instance norm misread a transposed gradient of one example."""
    first, *others = gradients
    if first is not None and len(first) == 1 and first.stride(0) != first.numel():
        first = first.clone(memory_format=torch.contiguous_format)
    return first, *others


def _operation(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]


def is_routed_by_shape(operations: Sequence[str]) -> bool:
    return _ROUTED_BY_SHAPE.issuperset(operations)
