"""Tensors whose values lie elsewhere, and are fetched whenever an operation reads them.

Autograd saves such a tensor as it saves any other, so a graph holds none of its values.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gengap_fast.common.messages import Refusal

# A weight or a pair of bases is often read several times in a row.
_RECENT = 2
_recent: dict["Source", Tensor] = {}
_sources: "weakref.WeakSet[Source]" = weakref.WeakSet()


class Source:
    """Where a tensor's values come from. `home` is that tensor, if this process holds all of it."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        fetch: Callable[[], Tensor] | None = None,
        home: Tensor | None = None,
    ) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self._fetch, self.home = fetch, home
        _sources.add(self)

    def fetch(self) -> Tensor:
        assert self._fetch is not None
        return self._fetch()


class Lazy(Tensor):
    """A read-only view of a source. Further views of it fetch nothing."""

    source: Source
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Source, view: Tensor | None = None) -> "Lazy":
        view = torch.empty(source.shape, device="meta") if view is None else view
        layout = view.shape, view.stride(), view.storage_offset()
        with torch.inference_mode(False):
            made: Lazy = Tensor._make_wrapper_subclass(
                cls, *layout, dtype=source.dtype, device=source.device
            )
        made.source = source
        return made

    def data_ptr(self) -> int:
        raise Refusal(
            "The model hands the memory of a sharded weight to a kernel of its own. Use its plain "
            "torch layers, or a whole model."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy({list(self.shape)}, {self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return whole(self).clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # Under inference mode, operations such as `to` come here whole, and may not be views.
        is_composite = func.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        )
        if func.is_view and not is_composite and func is not torch.ops.aten.view.dtype:
            source = args[0].source
            blank = torch.empty(math.prod(source.shape), dtype=source.dtype, device="meta")
            views = func(_viewed(blank, args[0]), *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Lazy(source, view), views)
        for place, own in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
            value = args[place] if place < len(args) else kwargs.get(own.name)
            if own.is_write and any(isinstance(leaf, Lazy) for leaf in tree_leaves(value)):
                raise Refusal(
                    f"The model writes to a sharded weight as it runs, in {func.__name__}. Change "
                    "a copy of the weight instead, or use a whole model."
                )
        args, kwargs = tree_map_only(Lazy, whole, (args, kwargs))
        return func(*args, **kwargs)


def whole(tensor: Tensor) -> Tensor:
    """The values as a plain tensor, which must not be written to."""
    if not isinstance(tensor, Lazy):
        return tensor
    with torch._C.DisableTorchFunction():
        if (values := _recent.pop(tensor.source, None)) is None:
            while len(_recent) >= _RECENT:
                del _recent[next(iter(_recent))]
            values = tensor.source.fetch().contiguous()
        _recent[tensor.source] = values
        return _viewed(values, tensor)


def all_whole(values: Any) -> Any:
    """`whole` for each tensor in a tree."""
    return tree_map_only(Lazy, whole, values) if _sources else values


def at_home(tensor: Tensor) -> Tensor:
    """The tensor behind a lazy one, if this process holds that, on whichever device."""
    home = tensor.source.home if isinstance(tensor, Lazy) else None
    return tensor if home is None else home


def forget_fetched() -> None:
    _recent.clear()


def _viewed(values: Tensor, view: Tensor) -> Tensor:
    offset = values.storage_offset() + view.storage_offset()
    return values.as_strided(view.shape, view.stride(), offset)
