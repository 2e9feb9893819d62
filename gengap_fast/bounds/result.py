"""What every bound returns, and the checks of their arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gengap_fast.common.messages import Refusal, require_number
from gengap_fast.common.results import Result, printable
from gengap_fast.common.tensors import Numbers
from gengap_fast.weights.moments import Floats

__all__ = ["Bound"]


@dataclass(frozen=True, eq=False, repr=False)
class Bound(Result):
    """The value of a bound, with its parts and what is known about its assumptions.

    Attributes:
        name: Which bound it is.
        value: The bound, also given by `float(bound)`. It is infinite where the theorem says
            nothing, and never NaN.
        terms: Its parts and constants, by name.
        vacuous: Whether it is no better than the trivial bound, such as an error of 1. That says
            nothing against the model.
        unmet: The assumptions that are known not to hold. With any, the value is an estimate and no
            guarantee.
    """

    name: str
    value: float
    terms: dict[str, float]
    vacuous: bool
    unmet: tuple[str, ...]

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        lines = [f"{self.name}: {self.value:.4g}{' (vacuous)' if self.vacuous else ''}"]
        lines += [f"  {name} = {value:.4g}" for name, value in self.terms.items()]
        lines += [f"  unmet: {assumption}" for assumption in self.unmet]
        return "\n".join(map(printable, lines))


def bound(
    name: str, value: Any, terms: Mapping[str, Any], trivial: float, unmet: Iterable[str] = ()
) -> Bound:
    plain = {key: float(term) for key, term in terms.items()}
    return Bound(name, float(value), plain, not value < trivial, tuple(dict.fromkeys(unmet)))


def unmet_of(value: Any) -> tuple[str, ...]:
    """The unmet assumptions of `value` if it is a `Bound`, which a derived bound inherits."""
    return value.unmet if isinstance(value, Bound) else ()


def checked_delta(delta: Any) -> float:
    return require_number("delta", delta, above=0, below=1)


def checked_batch_size(batch_size: int, n: int) -> int:
    if batch_size > n:
        raise Refusal(f"batch_size is {batch_size}, which is more than the n={n} examples.")
    return batch_size


def checked_steps(name: str, values: Numbers) -> Floats:
    try:
        if isinstance(values, torch.Tensor):
            values = values.detach().cpu().double()
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise Refusal(f"{name} must be a sequence of numbers, one for each step.") from error
    if array.ndim != 1:
        raise Refusal(f"{name} has shape {array.shape}, and needs one number for each step.")
    if len(bad := np.flatnonzero(~((array >= 0) & (array < np.inf)))):
        raise Refusal(
            f"{name} must be finite and not negative at every step, and {name}[{bad[0]}] is "
            f"{array[bad[0]]}."
        )
    return array


def product(*factors: tuple[Any, float]) -> Any:
    """Π base^exponent, through logarithms: no part overflows alone, and 0 times anything is 0."""
    with np.errstate(all="ignore"):
        logarithms = [
            np.log(np.asarray(base, np.float64)) * exponent
            for base, exponent in factors
            if exponent
        ]
        return np.nan_to_num(np.exp(sum(logarithms)), nan=0.0, posinf=np.inf)
