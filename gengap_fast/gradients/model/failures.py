"""Says what a model was given when it fails, since that is often how the data was read."""

import re
from typing import Any

import torch

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import is_labels

_MISFIT = re.compile(r"forward\(\) (takes|missing|got an unexpected keyword argument (?!'labels'))")
_NEEDS_FLOATS = re.compile(r"same dtype|should be the same|scalar type")


def explain(error: Exception, inputs: Any, batch: Batch, is_spread: bool) -> None:
    """Raises a better error, or adds a note to this one."""
    given = f"From {batch.source}, the model was given {_outline(inputs):.300}."
    if isinstance(error, NotImplementedError) and 'required "forward"' in str(error):
        raise Refusal(
            f"{error}. Give it one, or say how to call it, as in forward=lambda model, inputs: "
            "model.net(inputs)."
        ) from error
    if is_spread and isinstance(error, TypeError) and _MISFIT.search(str(error)):
        raise Refusal(
            f"{error}. {given} A tuple or a list is spread as its arguments, and a mapping as its "
            "keywords. Drop what it does not take, or pass forward=lambda model, inputs: "
            "model(inputs) with the call that it needs."
        ) from error
    if is_labels(inputs) and isinstance(error, RuntimeError) and _NEEDS_FLOATS.search(str(error)):
        raise Refusal(
            f"{error}. {given} Convert those integers to floats, scaled as in training: with "
            ".float(), or .astype(float) for a table or an array."
        ) from error
    if (
        batch.runs_alone
        and isinstance(error, RuntimeError)
        and not isinstance(error, torch.OutOfMemoryError)
    ):
        raise Refusal(
            f"{error}. {given} Its collate_fn does not put the examples on the first axis, so "
            "each runs alone, as it is collated."
        ) from error
    error.add_note(f"{given} To change that, pass collate_fn= or forward=.")


def _outline(inputs: Any) -> str:
    if isinstance(inputs, dict):
        return f"{{{', '.join(f'{key}: {_outline(value)}' for key, value in inputs.items())}}}"
    if type(inputs) is tuple:
        return f"({', '.join(map(_outline, inputs))})"
    if isinstance(inputs, list) and inputs:
        return f"a list of {len(inputs)} like {_outline(inputs[0])}"
    return (
        f"a tensor of {list(inputs.shape)} in {inputs.dtype}"
        if isinstance(inputs, torch.Tensor)
        else f"a {type(inputs).__name__}"
    )
