"""Runs a monitor's probes at their steps, and keeps their results."""

import functools
import sys
from collections.abc import Callable, Collection, Container, Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal, listed, require_integer
from gengap_fast.gradients.model.isolation import isolated
from gengap_fast.training.faults import Faults
from gengap_fast.training.results import decoded, detached, encoded

Probe = Callable[[Any], Any]


class Probes:
    def __init__(
        self,
        probes: Mapping[str, Probe] | None,
        when: int | Iterable[int],
        taken_names: Collection[str],
        faults: Faults,
    ) -> None:
        self._probes = _checked({} if probes is None else probes, taken_names)
        self._own: dict[str, Probe] = {}
        self.steps = _steps(when)
        self._faults = faults
        self.history: dict[str, list[tuple[int, Any]]] = {name: [] for name in self._probes}

    def add_own(self, probes: Mapping[str, Probe]) -> None:
        """Sets the monitor's own probes. They leave the model as it is, and may return None."""
        if taken := probes.keys() & self._probes.keys():
            raise Refusal(f"Rename the probe {listed(taken)}: a tracked monitor has that itself.")
        self._own = dict(probes)
        self.history |= {name: [] for name in probes if name not in self.history}

    def run(self, model: nn.Module, step: int) -> dict[str, Any]:
        """The results of the probes that did not raise."""
        results = {}

        def run_one(name: str) -> None:
            if name in self._probes:
                with isolated(model):
                    results[name] = detached(self._probes[name](model))
            elif (result := self._own[name](model)) is not None:
                results[name] = detached(result)

        for name in (*self._probes, *self._own):
            self._faults.attempt(f"The probe {name!r}", step, functools.partial(run_one, name))
        return results

    def keep(self, results: Mapping[str, Any], step: int) -> None:
        for name, result in results.items():
            self.history[name].append((step, result))

    def state(self) -> dict[str, Any]:
        return {
            name: [[step, encoded(result, self._note(name))] for step, result in entries]
            for name, entries in self.history.items()
        }

    def decode(self, state: Mapping[str, Any]) -> dict[str, list[tuple[int, Any]]]:
        """The probe history stored in `state`, including that of probes which no longer run."""
        stored = {
            name: [(step, decoded(result)) for step, result in entries]
            for name, entries in state.items()
        }
        return {name: [] for name in (*self._probes, *self._own)} | stored

    def _note(self, name: str) -> Callable[[str], None]:
        return lambda change: self._faults.warn_once(
            f"The monitor's state stores {change} for the probe {name!r}, as a checkpoint that "
            "held it could not be loaded safely. Return numbers, tensors, arrays, lists or dicts."
        )


def _checked(probes: Any, taken_names: Collection[str]) -> dict[str, Probe]:
    if not isinstance(probes, Mapping):
        raise Refusal(
            f"probes must map names to callables model -> result, not be a {type(probes).__name__}."
        )
    for name, probe in probes.items():
        if not isinstance(name, str) or not callable(probe):
            raise Refusal(
                f"The probe {name!r} must have a text name and be a callable model -> result, "
                f"such as lambda model: kernelized_similarity(model, data)."
            )
        if name in taken_names:
            raise Refusal(
                f"Rename the probe {name!r}: the monitor logs {listed(taken_names)} itself."
            )
    return dict(probes)


def _steps(when: Any) -> Container[int]:
    if isinstance(when, range):
        return when
    if isinstance(when, Tensor | np.ndarray):
        when = when.tolist()
    if isinstance(when, Iterable) and not isinstance(when, str):
        return {require_integer("Each step in probe_every", step, 0) for step in when}
    return range(0, sys.maxsize, require_integer("probe_every", when, 1))
