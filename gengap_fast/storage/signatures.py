"""What a model, loss and forward compute, in a form that can be stored and compared."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.common import tolerances

# The values on some of the data's own examples,
LOSSES, FIXED_LOSSES, GRADIENTS = "losses", "losses at a fixed output", "gradient norms"
# those of the model on made-up inputs (from the second input on, with "/" and its number),
OUTPUTS, MADE_UP_LOSSES, MADE_UP_GRADIENTS = "outputs", "made-up losses", "made-up gradient norms"
# and those of the loss alone, on made-up targets.
TARGET_LOSSES, TARGET_SLOPES = "losses by target", "slopes by target"
# An index has each example's whitened length in its shards, in the place of a sample.
LENGTHS = "lengths"

OF_THE_SAMPLE = frozenset([LOSSES, FIXED_LOSSES, GRADIENTS])
OF_THE_LOSS = frozenset([MADE_UP_LOSSES, TARGET_LOSSES, TARGET_SLOPES])
_WITHOUT_THE_MODEL = frozenset([FIXED_LOSSES, TARGET_LOSSES, TARGET_SLOPES])
_TOLERANCES = dict.fromkeys([GRADIENTS, MADE_UP_GRADIENTS], tolerances.STORED_GRADIENTS)
_TOLERANCES |= dict.fromkeys([OUTPUTS, MADE_UP_LOSSES, LENGTHS], tolerances.STORED_OUTPUTS)


class Signature(NamedTuple):
    """Code cannot be compared, so its values are. All fields are plain JSON, and hold no example.

    `gradients/engine/signing.py` takes a signature, and checks a call against one.
    """

    values: dict[str, list[float]]  # by the names above
    example: dict[str, Any] | None = None  # how to make up an example
    settings: dict[str, float | None] | None = None  # the modules' attributes that are numbers
    given: list[list[str]] | None = None  # which of `loss` and `forward` there may have been

    def without(self, kinds: Collection[str]) -> "Signature":
        return self._replace(values={k: v for k, v in self.values.items() if kind(k) not in kinds})

    def differing(self, other: "Signature", model_dtype: torch.dtype) -> set[str]:
        """The kinds of value that both have, and that differ by more than rounding."""
        return {
            kind(name)
            for name in self.values.keys() & other.values.keys()
            if not _are_close(kind(name), self.values[name], other.values[name], model_dtype)
        }


def kind(name: str) -> str:
    return name.partition("/")[0]


def are_same_outputs(first: Tensor, second: Tensor, model_dtype: torch.dtype) -> bool:
    """Whether each example's outputs agree, in two passes on one device."""
    if first.shape != second.shape:
        return False
    a, b = (side.reshape(len(side), -1) for side in (first, second))
    tolerance = max(tolerances.STORED_LOSSES, 4 * torch.finfo(model_dtype).eps)
    return bool(((a - b).norm(dim=1) <= tolerance * a.norm(dim=1)).all())


def _are_close(name: str, first: list[float], second: list[float], dtype: torch.dtype) -> bool:
    if len(first) != len(second):
        return False
    rounding = 0 if name in _WITHOUT_THE_MODEL else 16 * torch.finfo(dtype).eps
    tolerance = max(_TOLERANCES.get(name, tolerances.STORED_LOSSES), rounding)
    a, b = torch.tensor([first, second], dtype=torch.float64, device="cpu")
    if name == LENGTHS:
        # The median, as one may cross a kink. The squares of smaller ones underflow.
        return bool(((a - b).abs() / (a + 1e-12)).median() <= tolerance)
    # A made-up example may be confident, and then its tiny loss is mostly rounding.
    floor = tolerance if name == MADE_UP_LOSSES else torch.finfo(torch.float32).tiny
    return bool((a - b).norm() <= tolerance * a.norm() + floor)
