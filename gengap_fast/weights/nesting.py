"""Finds a model's weights among the other things that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.messages import listed, warn
from gengap_fast.weights.shards import DEEPSPEED_FILE

MONITOR_FORMAT = "gengap_fast.Monitor"
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")


def find_weights(checkpoint: Any, label: str) -> Any:
    """The entry that holds the weights, at any depth. That may be `checkpoint` itself."""
    if isinstance(checkpoint, list | tuple) and any(isinstance(v, Mapping) for v in checkpoint):
        checkpoint = dict(enumerate(checkpoint))
    if not isinstance(checkpoint, Mapping):
        return checkpoint
    if "mp_world_size" in checkpoint:
        raise ValueError(f"Cannot read {label}: {DEEPSPEED_FILE}")
    if _is_training_state(checkpoint):
        raise ValueError(f"{label} holds the state of an optimizer or a monitor, not weights.")
    containers = [
        key
        for key, value in checkpoint.items()
        if isinstance(value, Mapping | list | tuple | nn.Module)
        and _holds_tensors(value, least_axes=0 if key in _USUAL_KEYS else 2)
        and not str(key).endswith(("_extra_state", "_packed_params"))
    ]
    if not containers:
        return checkpoint
    matrices = [
        key
        for key, value in checkpoint.items()
        if isinstance(value, Tensor | np.ndarray) and value.ndim >= 2
    ]
    found = containers + matrices
    likely = [key for key in containers if key in _USUAL_KEYS] or found
    way_out = "pass that entry itself, or save it to a file of its own"
    if len(likely) > 1:
        raise ValueError(
            f"{label} holds weights under several keys: {listed(found)}. Choose one, and {way_out}."
        )
    if others := [key for key in found if key != likely[0]]:
        warn(
            f"Reading the weights under {likely[0]!r} in {label}, which also has "
            f"{listed(others)}. For another, {way_out}."
        )
    return find_weights(checkpoint[likely[0]], label)


def _holds_tensors(value: Any, least_axes: int, parents: tuple[int, ...] = ()) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim >= least_axes
    if isinstance(value, nn.Module):
        return _holds_tensors(list(value.parameters()), least_axes)
    if id(value) in parents or not isinstance(value, Mapping | list | tuple):
        return False
    if isinstance(value, Mapping) and _is_training_state(value):
        return False
    items = value.values() if isinstance(value, Mapping) else value
    return any(_holds_tensors(item, least_axes, (*parents, id(value))) for item in items)


def _is_training_state(entries: Mapping[Any, Any]) -> bool:
    written_by = entries.get("format")
    return "param_groups" in entries or (
        isinstance(written_by, str) and written_by == MONITOR_FORMAT
    )
