"""A monitor's records, as flat columns of numbers."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.messages import listed, warn
from gengap_fast.training.watched import Reading
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.ratios import gradient_ratios, zero_layers_message

LAYER_TURN = "layer_turn"
# How many records wait to be turned into rows together, which is quicker.
_TOGETHER = 16


class StepRecord(NamedTuple):
    step: int
    lr: float | Tensor
    reading: Reading
    turns: Floats | None = None  # each whole weight's distance over the step


class History:
    def __init__(
        self, names: list[str], taus: Floats, has_distance: bool, turn_taus: Floats | None
    ) -> None:
        self._names = names
        self._taus, self._turn_taus = taus, turn_taus
        self.scalars = ("zeta", "lr", *["distance"] * has_distance)
        self._widths = dict.fromkeys(("grad_norm", "weight_norm"), len(names))
        if turn_taus is not None:
            self.scalars, self._widths[LAYER_TURN] = (*self.scalars, "turn"), len(turn_taus)
        self._columns = {name: array("d") for name in ("step", *self.scalars, *self._widths)}
        self._settled = 0
        self._waiting: list[StepRecord] = []
        self._zero_weights: set[str] = set()
        self._zero_references: set[str] = set()

    def __len__(self) -> int:
        return self._settled + len(self._waiting)

    def add(self, record: StepRecord) -> None:
        self._waiting.append(record)
        # The first record is read as soon as it can be, so that its warnings come early.
        if not self._settled or len(self._waiting) >= _TOGETHER:
            self._settle(waits=False)

    def row(self, index: int) -> dict[str, float]:
        """A record's single numbers, with its step."""
        self._settle()
        return {name: self._columns[name][index] for name in (*self.scalars, "step")}

    def tensors(self) -> dict[str, Tensor]:
        self._settle()
        tensors = {name: torch.from_numpy(np.array(v)) for name, v in self._columns.items()}
        tensors["step"] = tensors["step"].long()
        for name, width in self._widths.items():
            tensors[name] = tensors[name].view(len(self), width)
        return tensors

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        if self._turn_taus is not None and "turn" not in tensors:
            # The run began without it.
            unknown = torch.full((len(tensors["step"]), len(self._turn_taus)), torch.nan)
            tensors = {**tensors, "turn": unknown.sum(1), LAYER_TURN: unknown}
        columns = {name: tensors[name].cpu().double().numpy() for name in self._columns}
        self._columns = {name: array("d", column.tobytes()) for name, column in columns.items()}
        self._settled, self._waiting = len(columns["step"]), []

    def _settle(self, waits: bool = True) -> None:
        while self._waiting and (waits or self._waiting[0].reading.is_ready):
            step, lr, reading, turns = self._waiting[0]
            gradient_norms, weight_norms = reading.settled()
            row: dict[str, Any] = {
                "step": step,
                "lr": float(lr),
                "zeta": self._taus @ gradient_ratios(gradient_norms, weight_norms),
                "distance": reading.distance,
                "grad_norm": gradient_norms,
                "weight_norm": weight_norms,
            }
            if turns is not None and self._turn_taus is not None:
                row |= {"turn": turns @ self._turn_taus, LAYER_TURN: turns}
            for name, column in self._columns.items():
                # By position, so that a row which Ctrl-C cut short is written over.
                values = array("d", np.asarray(row[name], np.float64).tobytes())
                column[self._settled * len(values) :] = values
            self._settled, self._waiting = self._settled + 1, self._waiting[1:]
            self._warn_of_zeros(weight_norms, reading.zero_references)

    def _warn_of_zeros(self, weight_norms: Floats, zero_references: Sequence[str]) -> None:
        messages = []
        if names := _new(zero_references, self._zero_references):
            messages.append(
                "The distance says nothing for layers that are all zero in the reference, as it "
                f"is 1 for any change: {listed(names, 20)}."
            )
        zero_weights = [self._names[index] for index in np.flatnonzero(weight_norms == 0)]
        if names := _new(zero_weights, self._zero_weights):
            messages.append(zero_layers_message(names))
        if messages:
            warn(" ".join(messages))


def _new(names: Sequence[str], known: set[str]) -> list[str]:
    new = [name for name in names if name not in known]
    known.update(new)
    return new
