"""Checks indices before a GPU gets them, where one that is out of range ends all use of the device.

A CPU raises IndexError by itself.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.data.classes import IGNORED_LABEL, are_labels_checked, is_labels

_ON_LABELS = frozenset([F.cross_entropy, F.nll_loss, F.multi_margin_loss])
_GATHERS = frozenset([torch.gather, Tensor.gather, torch.index_select, Tensor.index_select])
_GATHERS |= {torch.scatter, Tensor.scatter, Tensor.scatter_}
_CHECKED = _ON_LABELS | _GATHERS | {F.one_hot, Tensor.__getitem__}


def require_indices_in_range(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """For the functions with which losses read their labels."""
    if func not in _CHECKED or not args or args[0].is_cpu or are_labels_checked():
        return
    with torch._C.DisableTorchFunction():
        for indices, least, size in _indices(func, args, kwargs):
            if not (is_labels(indices) and indices.numel()):
                continue
            # Under vmap, those of all the examples.
            while torch._C._functorch.is_batchedtensor(indices):
                indices = torch._C._functorch.get_unwrapped(indices)
            if func in (F.cross_entropy, F.nll_loss):
                indices = indices * (indices != kwargs.get("ignore_index", IGNORED_LABEL))
            for extreme in torch.stack(indices.aminmax()).tolist():
                if not least <= extreme < size:
                    kind = "Target" if func in _ON_LABELS else "Index"
                    raise IndexError(f"{kind} {extreme} is out of bounds for {size} classes.")


def _indices(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[Any, int, float]]:
    """Each with the least value that it may hold, and the size of its axis."""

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
    elif func is Tensor.__getitem__:
        keys = args[1] if isinstance(args[1], tuple) else args[1:]
        for key, size in zip((key for key in keys if key is not None), values.shape, strict=False):
            if key is Ellipsis or getattr(key, "dtype", None) in (torch.bool, torch.uint8):
                return  # It may stand for several axes.
            yield key, -size, size
