"""Finds a model's weights among the other things that a checkpoint holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal, listed, warn
from gengap_fast.weights.shards import DEEPSPEED_FILE

MONITOR_FORMAT = "gengap_fast.Monitor"
USUAL_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "module", "net")
DEEPEST = 64


def find_weights(checkpoint: Any, label: str) -> Any:
    """The entry that holds the weights. That may be `checkpoint` itself."""
    survey = _Survey(label)
    for _ in range(DEEPEST + 1):
        if isinstance(checkpoint, list | tuple) and any(isinstance(v, Mapping) for v in checkpoint):
            checkpoint = dict(enumerate(checkpoint))
        if not isinstance(checkpoint, Mapping):
            return checkpoint
        if not (keys := _key_of_weights(checkpoint, label, survey)):
            return checkpoint
        checkpoint = checkpoint[keys[0]]
    raise survey.too_deep()


def _key_of_weights(checkpoint: Mapping[Any, Any], label: str, survey: "_Survey") -> list[Any]:
    """A list of the one key that holds the weights, or an empty list if they are at this level."""
    if "mp_world_size" in checkpoint:
        raise Refusal(f"Cannot read {label}: {DEEPSPEED_FILE}")
    if _is_training_state(checkpoint):
        raise Refusal(f"{label} holds the state of an optimizer or a monitor, not weights.")
    containers = [
        key
        for key, value in checkpoint.items()
        if not isinstance(value, Tensor)
        and isinstance(value, Mapping | list | tuple | nn.Module)
        and survey.contents(value).most_axes >= (0 if key in USUAL_KEYS else 2)
        and not str(key).endswith(("_extra_state", "_packed_params"))
    ]
    if not containers:
        return []
    matrices = [
        key
        for key, value in checkpoint.items()
        if isinstance(value, Tensor | np.ndarray) and value.ndim >= 2
    ]
    found = containers + matrices
    likely = [key for key in containers if key in USUAL_KEYS] or found
    way_out = "pass that entry itself, or save it to a file of its own"
    if len(likely) > 1:
        raise Refusal(
            f"{label} holds weights under several keys: {listed(found)}. Choose one, and {way_out}."
        )
    if others := [key for key in found if key != likely[0]]:
        warn(
            f"Reading the weights under {likely[0]!r} in {label}, which also has "
            f"{listed(others)}. For another, {way_out}."
        )
    return likely


class _Contents(NamedTuple):
    most_axes: int  # of any tensor, or -1
    levels: int


class _Survey:
    """Finds how deep containers are and what tensors they hold, visiting a shared one only once."""

    def __init__(self, label: str) -> None:
        self._label = label
        # Holding each container keeps its id from being used again.
        self._seen: dict[int, tuple[Any, _Contents]] = {}

    def contents(self, value: Any, depth: int = 1) -> _Contents:
        if isinstance(value, Tensor | np.ndarray):
            return _Contents(value.ndim, 0)
        if isinstance(value, nn.Module):
            return _Contents(max((p.ndim for p in value.parameters()), default=-1), 0)
        if not isinstance(value, Mapping | list | tuple):
            return _NOTHING
        if isinstance(value, Mapping) and _is_training_state(value):
            return _NOTHING
        if id(value) not in self._seen and depth < DEEPEST:
            # A placeholder, so that a container which holds itself does not recurse forever.
            self._seen[id(value)] = value, _NOTHING
            items = value.values() if isinstance(value, Mapping) else value
            axes, levels = zip(_NOTHING, *{self.contents(i, depth + 1) for i in items}, strict=True)
            self._seen[id(value)] = value, _Contents(max(axes), max(levels) + 1)
        if id(value) not in self._seen or depth + self._seen[id(value)][1].levels > DEEPEST:
            raise self.too_deep()
        return self._seen[id(value)][1]

    def too_deep(self) -> Refusal:
        return Refusal(
            f"{self._label} is nested more than {DEEPEST} levels deep. Pass the state dict alone."
        )


_NOTHING = _Contents(-1, 0)


def _is_training_state(entries: Mapping[Any, Any]) -> bool:
    written_by = entries.get("format")
    return "param_groups" in entries or (
        isinstance(written_by, str) and written_by == MONITOR_FORMAT
    )
