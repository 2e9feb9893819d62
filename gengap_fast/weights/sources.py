"""Reads one side of a comparison into named tensors."""

import os
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.naming import WRAPPER_NAMES, walk_modules
from gengap_fast.common.tensors import FLOATS, from_array, is_plain_on_cpu, require_own_values
from gengap_fast.weights.files import Unordered, load_checkpoint
from gengap_fast.weights.nesting import find_weights
from gengap_fast.weights.pickles import UnreadArray
from gengap_fast.weights.shards import (
    SHARDS_FILE,
    is_sharded,
    local_part,
    refuse_flat_shards,
    reshard,
)

Array = Tensor | np.ndarray[Any, Any]
Weights = nn.Module | Mapping[str, Array] | Iterable[Array] | Array | str | os.PathLike[str]

# Where the libraries that quantize put a weight's integers.
_PACKED_WEIGHT = re.compile(r"(weight(_packed|_qdata|\._data)?|_blocks|\bW_q|\bcodes)$")
_WIDE_NORMS = nn.LayerNorm, nn.RMSNorm


@dataclass
class Source:
    label: str  # what errors call it
    tensors: dict[str, Tensor] = field(default_factory=dict)
    raw_names: dict[str, str] = field(default_factory=dict)  # where they differ
    buffers: set[str] = field(default_factory=set)
    gains: set[str] = field(default_factory=set)  # of norms, which may have several dimensions
    is_module: bool = False
    is_bare: bool = False
    is_ordered: bool = True  # as the model is

    def add(self, name: str, raw_name: str, tensor: Tensor) -> None:
        refuse_flat_shards(name, tensor, self.label)
        if name in self.tensors and self.tensors[name] is not tensor:
            raise ValueError(
                f"{self.label} has both {self.raw_names.get(name, name)!r} and {raw_name!r}, "
                "which are one name without their wrappers. Remove one of them."
            )
        self.tensors[name] = tensor
        if raw_name != name:
            self.raw_names[name] = raw_name


def read_source(weights: Weights, label: str) -> Source:
    if isinstance(weights, str | os.PathLike):
        return _read_file(os.fspath(weights))
    return _read_object(find_weights(weights, label), label)


def _read_file(path: str) -> Source:
    if not path:
        raise ValueError("The path of a checkpoint is empty.")
    label = repr(path)
    weights = find_weights(load_checkpoint(Path(path).expanduser()), label)
    if not isinstance(weights, Mapping | list | tuple | Tensor):
        raise ValueError(f"{label} holds no tensors. Pass the file that holds the weights.")
    source = _read_object(weights, label)
    if any(map(is_sharded, source.tensors.values())):
        raise ValueError(f"Cannot read {label}: {SHARDS_FILE}")
    source.is_ordered = not isinstance(weights, Unordered)
    return source


def _read_object(weights: Any, label: str) -> Source:
    if isinstance(weights, nn.Module):
        return _read_module(weights, label)
    if isinstance(weights, Mapping):
        return _read_named(weights.items(), label)
    if isinstance(weights, Tensor | np.ndarray):
        weights = [weights]
    if isinstance(weights, bytes) or not isinstance(weights, Iterable):
        raise TypeError(
            f"{label} is a {type(weights).__name__}. Pass a module, a state dict, "
            "one or more tensors or arrays, or the path of a checkpoint."
        )
    items: list[Any] = list(weights)
    if items and all(_is_named_tensor(item) for item in items):
        return _read_named(items, label)
    source = Source(label, is_bare=True)
    for index, item in enumerate(items):
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(f"Item {index} of {label} is a {type(item).__name__}, not a tensor.")
        source.add(str(index), str(index), item if isinstance(item, Tensor) else from_array(item))
    return source


def _is_named_tensor(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Tensor | np.ndarray)


def _read_module(model: nn.Module, label: str) -> Source:
    source = Source(label, is_module=True)
    modules = walk_modules(model)
    reshard(module for _, _, module in modules)
    for plain, raw, module in modules:
        if hasattr(type(module), "_weight_bias") or "_packed_params" in module._modules:
            _refuse_quantized(f"{plain}weight", label)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                source.add(plain + name, raw + name, parameter)
                if isinstance(module, _WIDE_NORMS):
                    source.gains.add(plain + name)
        for name in module._buffers:
            source.buffers.add(plain + name)
    return source


def _read_named(items: Iterable[tuple[Any, Any]], label: str) -> Source:
    source = Source(label)
    for key, value in items:
        raw = str(key)
        if isinstance(value, Tensor | np.ndarray):
            name = ".".join([part for part in raw.split(".") if part not in WRAPPER_NAMES])
            source.add(name, raw, value if isinstance(value, Tensor) else from_array(value))
        elif "_packed_params" in raw:
            _refuse_quantized(raw, label)
        elif isinstance(value, UnreadArray):
            raise TypeError(
                f"The entry {key!r} of {label} is a NumPy array, and those are not unpickled. "
                "If you trust the file, load it yourself and pass the mapping."
            )
    return source


def identity(tensor: Tensor) -> Hashable:
    """Equal for the names of a tied weight, also in a state dict, where each is a new object."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if plain and (address := tensor.data_ptr()):
        return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()
    if is_sharded(tensor):
        # An empty shard has no address, and every rank must find the same ties.
        part = local_part(tensor)
        return part.untyped_storage()._cdata, part.storage_offset(), tensor.shape
    return id(tensor)


def is_layer_by_default(name: str, tensor: Tensor, source: Source) -> bool:
    """Quantized weights count here, so that they are refused and not passed over."""
    if source.is_bare or (type(tensor) is not nn.Parameter and nn.parameter.is_lazy(tensor)):
        return True
    return tensor.ndim >= 2 and is_weight(name, tensor)


def is_weight(name: str, tensor: Tensor) -> bool:
    """Not a counter, an index or a mask, which no pattern chooses."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized)
    return not is_integer or bool(_PACKED_WEIGHT.search(name))


def require_readable(name: str, tensor: Tensor, label: str) -> None:
    if is_plain_on_cpu(tensor) and tensor.dtype in FLOATS and tensor.untyped_storage().nbytes():
        return
    require_own_values(name, local_part(tensor))
    if tensor.is_complex():
        raise TypeError(f"{name!r} of {label} is complex. Pass torch.view_as_real of it.")
    if tensor.dtype not in FLOATS:
        _refuse_quantized(name, label, f" ({tensor.dtype})")


def _refuse_quantized(name: str, label: str, detail: str = "") -> None:
    raise TypeError(
        f"{name!r} of {label} is quantized or not floating-point{detail}. "
        "Dequantize it to float64, float32, bfloat16 or float16 first."
    )
