"""Describes a call fully enough to tell whether stored work, or another rank's, belongs to it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.loss_samples import loss_sample
from gengap_fast.gradients.engine.resume import CallIdentity, ResumeFolder
from gengap_fast.gradients.losses.objectives import Of
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.files import checked_path
from gengap_fast.storage.records import Tensors


def resumable(
    context: CallContext,
    resume_dir: Any,
    weights: Mapping[str, str],
    sides: Mapping[str, Examples],
    settings: Mapping[str, Any],
    loss: Loss | None,
    more_losses: Tensors | None = None,
    of: Of | None = "loss",
    folder_type: type[ResumeFolder] = ResumeFolder,
) -> CallContext:
    """A copy of `context` that keeps its work in `resume_dir`, if one is given.

    `settings` are plain JSON, and `of` is the scalar of the side that is called "test".
    """
    for name, value in {**settings, "use of resume_dir": resume_dir is not None}.items():
        context.ranks.require_same(name, value)
    if resume_dir is None:
        return context
    folder = checked_path(folder_type.argument, resume_dir)
    data = {name: examples.fingerprint() for name, examples in sides.items()}
    losses = {
        name: loss_sample(context, examples, loss, of if name == "test" else "loss")
        for name, examples in sides.items()
    }
    settings = {**settings, "params": list(context.parameters)}
    call = CallIdentity(weights, sides, data, settings, losses | (more_losses or {}))
    model_dtype = context.runner.model_dtype
    store = folder_type(folder, call, context.ranks, context.device, model_dtype)
    context.attempts.keep_in(store)
    return replace(context, store=store)
