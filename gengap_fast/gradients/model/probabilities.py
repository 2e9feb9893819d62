"""Outputs that a sigmoid or a softmax has made probabilities, and the logits behind them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.model.graph import operation

SIGMOID, SOFTMAX = "Sigmoid", "Softmax"
# The kind for arithmetic on a sigmoid or a softmax, which may or may not give probabilities.
DERIVED = "Derived"

_SQUASHES = {
    **dict.fromkeys([torch.sigmoid, torch.sigmoid_, Tensor.sigmoid, Tensor.sigmoid_], SIGMOID),
    torch.special.expit: SIGMOID,
    **dict.fromkeys([torch.softmax, Tensor.softmax, F.softmax, torch.special.softmax], SOFTMAX),
}
# Functions, and then graph operations, after which probabilities are still probabilities.
_MOVING_FUNCTIONS = frozenset(
    """
    view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze permute transpose t
    movedim __getitem__ select narrow contiguous clone float double to type_as
    """.split()  # noqa: SIM905
)
_MOVING_OPERATIONS = frozenset(
    """
    Alias Clone ToCopy View UnsafeView ReshapeAlias Squeeze Unsqueeze Permute Transpose T Select
    Slice Index Unbind Split SplitWithSizes Clamp ClampMin ClampMax Cat Stack Mean Amax Amin Max Min
    """.split()  # noqa: SIM905
)
_ARITHMETIC = frozenset(["Add", "Sub", "Rsub", "Mul", "Div", "Sum"])


class Probabilities(NamedTuple):
    kind: str
    logits: Tensor  # of the output's shape and dtype
    source: Tensor  # what both the output and the logits are made from

    @classmethod
    def from_values(cls, kind: str, output: Tensor) -> Self:
        """Recovers logits from probabilities. They are too near 0 where those round to 0 or 1."""
        limits = torch.finfo(output.dtype)
        if kind == DERIVED:
            return cls(kind, output, output)
        if kind == SIGMOID or output.numel() == len(output):
            return cls(kind, output.clamp(limits.tiny, 1 - limits.eps / 2).logit(), output)
        return cls(kind, output.clamp_min(limits.tiny).log(), output)


def kind_in_graph(output: Tensor) -> str | None:
    """The kind of probabilities that `output` holds, read from its autograd graph.

    None unless every path from the output meets a sigmoid or a softmax before any layer.
    """
    kinds, seen, pending = set(), set(), [output.grad_fn]
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        name, below = operation(node), [child for child, _ in node.next_functions]
        if name == "Exp" and operation(below[0]) in ("LogSoftmax", "LogSigmoid"):
            name = operation(below[0]).removeprefix("Log")
        if name in (SIGMOID, SOFTMAX):
            kinds.add(name)
        elif name in _MOVING_OPERATIONS or name in _ARITHMETIC:
            kinds |= {DERIVED} if name in _ARITHMETIC else set()
            pending += below
        else:
            return None
    return (
        next((kind for kind in (DERIVED, SOFTMAX, SIGMOID) if kind in kinds), None)
        if kinds - {DERIVED}
        else None
    )


def require_logits(probabilities: Probabilities | None) -> None:
    if probabilities and probabilities.kind == DERIVED:
        raise Refusal(
            "The model's output is worked out from a sigmoid or a softmax, so it may be "
            "probabilities or logits. Pass forward= to give logits, as model(inputs).logit() or "
            ".log() do for probabilities. For a loss, loss= serves too."
        )


class _Trail(NamedTuple):
    kind: str
    source: Tensor
    moves: tuple[tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]], ...]
    versions: tuple[int, int]  # of the source, and of the tensor that the trail leads to


class LogitKeeper(TorchFunctionMode):
    """Keeps what goes into each sigmoid and softmax, as a confident one rounds to 1."""

    def __init__(self) -> None:
        super().__init__()
        self._trails = WeakIdKeyDictionary()

    def behind(self, returned: Tensor, output: Tensor) -> Probabilities | None:
        """The logits behind the tensor that the model `returned`, if they were kept.

        `output` is that tensor, reshaped and widened.
        """
        if (trail := self._trail(returned)) is None:
            return None
        logits = trail.source
        for move, args, kwargs in trail.moves:
            logits = move(logits.contiguous(), *args, **kwargs)
        if trail.kind == SOFTMAX and logits.numel() != trail.source.numel():
            return Probabilities.from_values(SOFTMAX, output)
        return Probabilities(trail.kind, logits.to(output).reshape(output.shape), trail.source)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if args and (kind := _SQUASHES.get(func)):
            source = args[0].clone() if name.endswith("_") else args[0]
            result = func(*args, **kwargs)
            self._trails[result] = _Trail(kind, source, (), _versions(source, result))
            return result
        result = func(*args, **kwargs)
        is_move = name in _MOVING_FUNCTIONS and args and isinstance(result, Tensor)
        if is_move and result is not args[0] and (trail := self._trail(args[0])):
            moves = *trail.moves, (func, args[1:], kwargs)
            versions = _versions(trail.source, result)
            self._trails[result] = trail._replace(moves=moves, versions=versions)
        return result

    def _trail(self, tensor: Tensor) -> _Trail | None:
        trail: _Trail | None = self._trails.get(tensor)
        return trail if trail and trail.versions == _versions(trail.source, tensor) else None


def _versions(source: Tensor, result: Tensor) -> tuple[int, int]:
    """Both tensors' in-place write counters, or zeros in inference mode, which has none."""
    return (
        (0, 0)
        if source.is_inference() or result.is_inference()
        else (source._version, result._version)
    )
