"""Reads one side of a comparison into named tensors."""

import os
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.naming import WRAPPER_NAMES, walk_modules
from gengap_fast.common.tensors import FLOATS, from_array, require_own_values

Array = Tensor | np.ndarray[Any, Any]
Weights = nn.Module | Mapping[str, Array] | Iterable[Array] | Array


@dataclass
class Source:
    label: str  # what errors call it
    tensors: dict[str, Tensor] = field(default_factory=dict)
    raw_names: dict[str, str] = field(default_factory=dict)  # where they differ
    buffers: set[str] = field(default_factory=set)
    gains: set[str] = field(default_factory=set)  # of norms, which may have several dimensions
    is_module: bool = False
    is_bare: bool = False

    def add(self, name: str, raw_name: str, tensor: Tensor) -> None:
        if name in self.tensors and self.tensors[name] is not tensor:
            raise ValueError(
                f"{self.label} has both {self.raw_names.get(name, name)!r} and {raw_name!r}, "
                "which are one name without their wrappers. Remove one of them."
            )
        self.tensors[name] = tensor
        if raw_name != name:
            self.raw_names[name] = raw_name


def read_source(weights: Weights, label: str) -> Source:
    if isinstance(weights, nn.Module):
        return _read_module(weights, label)
    if isinstance(weights, Mapping):
        return _read_named(weights.items(), label)
    if isinstance(weights, Tensor | np.ndarray):
        weights = [weights]
    if isinstance(weights, str | bytes | os.PathLike) or not isinstance(weights, Iterable):
        raise TypeError(
            f"{label} is a {type(weights).__name__}. Pass a module, a state dict, "
            "or one or more tensors or arrays."
        )
    items: list[Any] = list(weights)
    if items and all(isinstance(item, tuple) and len(item) == 2 for item in items):
        return _read_named(items, label)
    source = Source(label, is_bare=True)
    for index, item in enumerate(items):
        if not isinstance(item, Tensor | np.ndarray):
            raise TypeError(f"Item {index} of {label} is a {type(item).__name__}, not a tensor.")
        source.tensors[str(index)] = item if isinstance(item, Tensor) else from_array(item)
    return source


def _read_module(model: nn.Module, label: str) -> Source:
    source = Source(label, is_module=True)
    for plain, raw, module in walk_modules(model):
        if hasattr(type(module), "_weight_bias") or "_packed_params" in module._modules:
            _refuse_quantized(f"{plain}weight", label)
        for name, parameter in module._parameters.items():
            if parameter is not None:
                source.add(plain + name, raw + name, parameter)
        if isinstance(module, nn.LayerNorm | nn.RMSNorm):
            source.gains.update([plain + name for name in module._parameters])
        source.buffers.update([plain + name for name in module._buffers])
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
        elif isinstance(value, Mapping | list | tuple | nn.Module) and "_extra_state" not in raw:
            raise TypeError(
                f"The entry {key!r} of {label} is a {type(value).__name__}, not a tensor. "
                "If this is a whole checkpoint, pass the entry that holds the weights."
            )
    return source


def identity(tensor: Tensor) -> Hashable:
    """Equal for the names of a tied weight, also in a state dict, where each is a new object."""
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    if plain and (address := tensor.data_ptr()):
        return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride()
    return id(tensor)


def is_layer_by_default(name: str, tensor: Tensor, source: Source) -> bool:
    """Quantized weights count here, so that they are refused and not passed over."""
    if source.is_bare or nn.parameter.is_lazy(tensor):
        return True
    if tensor.ndim < 2:
        return False
    if tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized:
        return True
    # Position ids and masks are integers too.
    return name.rpartition(".")[2] in ("weight", "qweight", "weight_packed")


def require_readable(name: str, tensor: Tensor, label: str) -> None:
    require_own_values(name, tensor)
    if tensor.is_complex():
        raise TypeError(f"{name!r} of {label} is complex. Pass torch.view_as_real of it.")
    if tensor.dtype not in FLOATS:
        _refuse_quantized(name, label, f" ({tensor.dtype})")


def _refuse_quantized(name: str, label: str, detail: str = "") -> None:
    raise TypeError(
        f"{name!r} of {label} is quantized or not floating-point{detail}. "
        "Dequantize it to float64, float32, bfloat16 or float16 first."
    )
