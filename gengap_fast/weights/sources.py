"""Reads one side of a comparison into named tensors."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import WRAPPER_NAMES, walk_modules
from gengap_fast.common.tensors import from_array
from gengap_fast.ecosystems.peft import AdapterConfig, saved_twice
from gengap_fast.weights.deferred import identity, refused
from gengap_fast.weights.files.checkpoints import Unordered, read_checkpoint
from gengap_fast.weights.files.nesting import find_weights
from gengap_fast.weights.files.pickles import UnreadArray
from gengap_fast.weights.readable import fault_of, is_weight, packed_names, quantized_message
from gengap_fast.weights.shards import SHARDS_FILE, is_sharded, refuse_flat_shards, reshard

Array = Tensor | np.ndarray[Any, Any]
Weights = nn.Module | Mapping[str, Array] | Iterable[Array] | Array | str | os.PathLike[str]

_WIDE_NORMS = nn.LayerNorm, nn.RMSNorm


@dataclass
class Source:
    label: str  # what errors call it
    tensors: dict[str, Tensor] = field(default_factory=dict)
    raw_names: dict[str, str] = field(default_factory=dict)  # as given, where they differ
    buffers: dict[str, Tensor] = field(default_factory=dict)
    # Names of norm layers' parameters, which may have several dimensions.
    gains: set[str] = field(default_factory=set)
    modules: Sequence[tuple[str, str, nn.Module]] = ()  # as `walk_modules` gives them
    adapter_config: AdapterConfig | None = None
    is_module: bool = False
    is_bare: bool = False
    is_ordered: bool = True  # whether the tensors are in the model's order
    is_one_copy: bool = False  # whether it is one of several networks in a state dict

    def add(self, name: str, raw_name: str, tensor: Tensor) -> None:
        refuse_flat_shards(name, tensor, self.label)
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise Refusal(
                f"{self.label} has both {self.raw_names.get(name, name)!r} and {raw_name!r}, "
                "which are one name without their wrappers. Remove one of them."
            )
        if raw_name != name:
            self.raw_names[name] = raw_name

    def copy_values(self) -> None:
        """Replaces the tensors by copies of their present values. Tied weights stay tied."""
        copies: dict[Hashable, Tensor] = {}
        for tensors in (self.tensors, self.buffers):
            for name, tensor in tensors.items():
                if (key := identity(tensor)) not in copies:
                    is_readable = not (is_weight(name, tensor) and fault_of(name, tensor, ""))
                    copies[key] = tensor.detach().clone() if is_readable else tensor
                tensors[name] = copies[key]


def read_source(weights: Weights, label: str) -> Source:
    if isinstance(weights, str | os.PathLike):
        return _read_file(os.fspath(weights))
    return _read_object(find_weights(weights, label), label)


def _read_file(path: str) -> Source:
    if not path:
        raise Refusal("The path of a checkpoint is empty.")
    label = repr(path)
    weights, config = read_checkpoint(Path(path).expanduser(), label)
    if not isinstance(weights, Mapping | list | tuple | Tensor):
        raise Refusal(f"{label} holds no tensors. Pass the file that holds the weights.")
    source = _read_object(weights, label)
    if any(map(is_sharded, source.tensors.values())):
        raise Refusal(f"Cannot read {label}: {SHARDS_FILE}")
    source.is_ordered = not isinstance(weights, Unordered)
    source.adapter_config = None if config is None else AdapterConfig(config, label)
    return source


def _read_object(weights: Any, label: str) -> Source:
    if isinstance(weights, nn.Module):
        return _read_module(weights, label)
    if isinstance(weights, Mapping):
        return _read_named(weights.items(), label)
    if isinstance(weights, Tensor | np.ndarray):
        weights = [weights]
    if isinstance(weights, bytes) or not isinstance(weights, Iterable):
        raise Refusal(
            f"{label} is a {type(weights).__name__}. Pass a module, a state dict, "
            "one or more tensors or arrays, or the path of a checkpoint."
        )
    items: list[Any] = list(weights)
    if items and all(_is_named_tensor(item) for item in items):
        return _read_named(items, label)
    source = Source(label, is_bare=True)
    for index, item in enumerate(items):
        if not isinstance(item, Tensor | np.ndarray):
            raise Refusal(f"Item {index} of {label} is a {type(item).__name__}, not a tensor.")
        source.add(str(index), str(index), item if isinstance(item, Tensor) else from_array(item))
    return source


def _is_named_tensor(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Tensor | np.ndarray)


def _read_module(model: nn.Module, label: str) -> Source:
    modules = walk_modules(model)
    source = Source(label, modules=modules, is_module=True)
    reshard(module for _, _, module in modules)
    for plain, raw, module in modules:
        if hasattr(type(module), "_weight_bias") or "_packed_params" in module._modules:
            _mark_quantized(source, f"{plain}weight")
        parameters, buffers = module._parameters, module._buffers
        if not (parameters or buffers):
            continue
        for name, parameter in parameters.items():
            if parameter is not None:
                source.add(plain + name, raw + name, parameter)
        if isinstance(module, _WIDE_NORMS):
            source.gains.update(plain + name for name in parameters)
        for name, buffer in buffers.items():
            if buffer is not None:
                source.buffers[plain + name] = buffer
        # GPTQ and AWQ keep their weights in buffers, and HQQ may keep its own as floats.
        if "qweight" in buffers:
            _mark_quantized(source, f"{plain}weight")
        elif "W_q" in parameters and "meta" in vars(module):
            _mark_quantized(source, f"{plain}W_q")
    return source


def _read_named(items: Iterable[tuple[Any, Any]], label: str) -> Source:
    source = Source(label)
    for key, value in items:
        raw = str(key)
        if isinstance(value, Tensor | np.ndarray):
            name = raw
            if "_orig_mod" in raw or "_module." in raw:
                name = ".".join([part for part in raw.split(".") if part not in WRAPPER_NAMES])
            source.add(name, raw, value if isinstance(value, Tensor) else from_array(value))
        elif "_packed_params" in raw:
            _mark_quantized(source, raw)
        elif isinstance(value, UnreadArray):
            raise Refusal(
                f"The entry {key!r} of {label} is a NumPy array, and those are not unpickled. "
                "If you trust the file, load it yourself and pass the mapping."
            )
    for name in saved_twice(source.tensors):
        del source.tensors[name]
    for name in packed_names(source.tensors):
        _mark_quantized(source, name)
    return source


def _mark_quantized(source: Source, name: str) -> None:
    source.tensors[name] = refused(quantized_message(name, source.label))
