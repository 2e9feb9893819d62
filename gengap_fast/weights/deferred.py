"""Tensors whose values are read or formed only when they are needed, a slab of rows at a time."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from gengap_fast.common.messages import Refusal
from gengap_fast.weights.shards import is_sharded, local_part, whole

# Gives some rows of a tensor's first axis.
Rows = Callable[[slice], Tensor]
# Makes a weight from its parts, which it gets by their roles.
Form = Callable[[Mapping[str, Tensor]], Tensor]

# A CPU's slab stays in cache between being made and being summed. A GPU's must be worth a launch.
_CPU_SLAB, _GPU_SLAB = 1 << 18, 1 << 24


class Deferred(Tensor):
    """A tensor with a shape, a dtype and a device, whose values are made only on demand.

    It subclasses `Tensor` because users' predicates get it. Any operation on it makes all its
    values.
    """

    open: Callable[[], Rows]
    origin: Hashable = None  # equal for tensors that are known to be one
    refusal: str | None = None  # why there are no values
    form: Form | None = None
    parts: Mapping[str, Tensor] = {}

    def __new__(
        cls,
        shape: Sequence[int],
        open: Callable[[], Rows],
        dtype: torch.dtype = torch.float64,
        device: torch.device | str = "cpu",
    ) -> Self:
        tensor = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device(device))
        tensor.open = open
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, values_of, (args, kwargs or {}))
        return operation(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({tuple(self.shape)}, {self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return values_of(self).numpy(force=force)

    def tolist(self) -> Any:
        return values_of(self).tolist()


def refused(refusal: str, shape: Sequence[int] = (0, 0)) -> Deferred:
    """A placeholder for a weight that cannot be read, which is an error only if it is chosen."""

    def refuse() -> NoReturn:
        raise Refusal(refusal)

    tensor = Deferred(shape, refuse)
    tensor.refusal = refusal
    return tensor


def rows_of(tensor: Tensor) -> Rows:
    """A function that reads rows of `tensor`, of which a scalar has one.

    A sharded tensor is gathered, so every rank must call this.
    """
    if isinstance(tensor, Deferred):
        return tensor.open()
    values = whole(tensor).detach()
    rows: Tensor = torch.atleast_1d(values if values.layout == torch.strided else values.to_dense())
    return rows.__getitem__


def values_of(tensor: Tensor) -> Tensor:
    """All the values, as a plain tensor with no graph."""
    return rows_of(tensor)(slice(None)).reshape(tensor.shape)


def slabs(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yields matching blocks of rows from tensors of one shape, first to last."""
    shape = tensors[0].shape or (1,)
    size = _CPU_SLAB if all(tensor.is_cpu for tensor in tensors) else _GPU_SLAB
    step = max(size // max(math.prod(shape[1:]), 1), 1)
    readers = list(map(rows_of, tensors))
    for start in range(0, max(shape[0], 1), step):
        yield [read(slice(start, start + step)) for read in readers]


def new_slab(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An empty tensor, allocated by NumPy on a CPU.

    glibc does not reuse torch's aligned blocks well: a dozen freed slabs would stay resident.
    """
    if device.type != "cpu" or not math.prod(shape):
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def same_values(a: Tensor, b: Tensor) -> bool:
    if identity(a) == identity(b):
        return True
    if a.shape != b.shape or a.is_meta or b.is_meta:
        return False
    dtype = torch.promote_types(a.dtype, b.dtype) if a.dtype != b.dtype else a.dtype
    return all(
        torch.allclose(x.to(dtype), y.to(x.device, dtype), rtol=0, atol=0, equal_nan=True)
        for x, y in slabs(a, b)
    )


def identity(tensor: Tensor) -> Hashable:
    """A key that tied weights share, even in a state dict, where each name has a new object."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if plain and (address := tensor.data_ptr()):
        return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()
    if is_sharded(tensor):
        # An empty shard has no address, and every rank must find the same ties.
        part = local_part(tensor)
        return part.untyped_storage()._cdata, part.storage_offset(), tensor.shape
    return (isinstance(tensor, Deferred) and tensor.origin) or id(tensor)


def formed(form: Form, parts: Mapping[str, Tensor]) -> Tensor:
    """The weight that `form` makes. It follows the parts' values, and remembers how it was made."""
    weight = form(parts)
    if isinstance(weight, Deferred) and all(weight is not part for part in parts.values()):
        weight.form, weight.parts = form, parts
        weight.origin = form, tuple(map(identity, parts.values()))
    return weight


def stored_parts(weight: Tensor) -> list[Tensor]:
    """What a weight is formed from, or the weight itself."""
    if isinstance(weight, Deferred) and weight.form is not None:
        return [stored for part in weight.parts.values() for stored in stored_parts(part)]
    return [weight]


def with_stored_parts(weight: Tensor, replace: Callable[[Tensor], Tensor]) -> Tensor:
    """The same weight, formed from other parts."""
    if isinstance(weight, Deferred) and weight.form is not None:
        parts = {role: with_stored_parts(part, replace) for role, part in weight.parts.items()}
        return formed(weight.form, parts)
    return replace(weight)
