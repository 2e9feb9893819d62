"""Checks indices before a GPU gets them, where one that is out of range ends all use of the device.

A CPU raises IndexError by itself.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gengap_fast.data.classes import IGNORED_LABEL, are_labels_checked, is_labels

_ON_LABELS = frozenset([F.cross_entropy, F.nll_loss, F.multi_margin_loss])
_GATHERS = frozenset([torch.gather, Tensor.gather, torch.index_select, Tensor.index_select])
_GATHERS |= {
    torch.scatter,
    Tensor.scatter,
    Tensor.scatter_,
    torch.scatter_add,
    Tensor.scatter_add,
    Tensor.scatter_add_,
}
_BY_KEYS = frozenset([Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_])
_CHECKED = _ON_LABELS | _GATHERS | _BY_KEYS | {F.one_hot, F.embedding, F.binary_cross_entropy}


class IndexGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        require_indices_in_range(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def require_indices_in_range(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises for an out-of-range index off the CPU, in the functions that losses read labels by."""
    if func not in _CHECKED or not args or args[0].is_cpu or are_labels_checked():
        return
    with torch._C.DisableTorchFunction():
        for shares in args[:2] if func is F.binary_cross_entropy else ():
            if not all(0 <= extreme <= 1 for extreme in _extremes(shares)):
                raise RuntimeError("all elements of input and target should be between 0 and 1")
        for indices, least, size in _indices(func, args, kwargs):
            if func in (F.cross_entropy, F.nll_loss) and is_labels(indices):
                indices = indices * (indices != kwargs.get("ignore_index", IGNORED_LABEL))
            for extreme in _extremes(indices) if is_labels(indices) else ():
                if not least <= extreme < size:
                    kind = "Target" if func in _ON_LABELS else "Index"
                    raise IndexError(f"{kind} {extreme} is out of bounds for size {size}.")


def _extremes(values: Tensor) -> list[float]:
    """The minimum and the maximum of `values`. Under vmap, they cover all the examples."""
    while torch._C._functorch.is_batchedtensor(values):
        values = torch._C._functorch.get_unwrapped(values)
    return torch.stack(values.detach().aminmax()).tolist() if values.numel() else []


def _indices(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, int, float]]:
    """The call's index arguments, each with its least valid value and the size of its axis."""

    def argument(place: int, name: str, default: Any = None) -> Any:
        return args[place] if place < len(args) else kwargs.get(name, default)

    values = args[0]
    if func is F.one_hot:
        classes = argument(1, "num_classes", -1)
        yield values, 0, classes if classes > 0 else torch.inf
    elif func in _ON_LABELS and values.ndim:
        yield argument(1, "target"), 0, values.shape[min(1, values.ndim - 1)]
    elif func in _GATHERS and values.ndim:
        yield argument(2, "index"), 0, values.shape[argument(1, "dim")]
    elif func is F.embedding:
        yield values, 0, len(argument(1, "weight"))
    elif func in _BY_KEYS:
        keys = args[1] if isinstance(args[1], tuple) else args[1:2]
        keys = tuple(key for key in keys if key is not None)
        # The keys after an ellipsis count from the end. A mask may cover several axes.
        for side in (slice(None), slice(None, None, -1))[: 1 + any(key is ... for key in keys)]:
            for key, size in zip(keys[side], values.shape[side], strict=False):
                if key is ... or getattr(key, "dtype", None) in (torch.bool, torch.uint8):
                    break
                yield key, -size, size
