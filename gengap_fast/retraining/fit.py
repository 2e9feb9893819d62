"""Retrains with the user's own training function."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.common.randomness import keeping_random_state, seed_all
from gengap_fast.curvature.driver.asked import Asked
from gengap_fast.data.examples import Examples
from gengap_fast.data.items import OwnItems
from gengap_fast.data.reading import Data
from gengap_fast.gradients.engine.calls import Call, resumable
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import (
    CallContext,
    Options,
    attempts_at,
    open_context,
    run_call,
)
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.ranks import outside_the_group
from gengap_fast.gradients.engine.resume import Folder
from gengap_fast.gradients.losses.objectives import Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.gradients.model.protection import protected
from gengap_fast.retraining.results import Retraining
from gengap_fast.retraining.runs import Runs, outcome
from gengap_fast.retraining.values import checked_values
from gengap_fast.storage.fingerprints import weights_fingerprint
from gengap_fast.storage.records import Tensors

Fit = Callable[[Any, Any, int], object]

# By these, a trainer would join the other ranks, which train other runs.
_LAUNCHERS_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
# How far apart the seeds of the control runs lie, so that repeats do not share them.
_SEED_STRIDE = 1_000_003


def fitted_runs(
    model: nn.Module,
    train: Data,
    test: Data,
    fit: Fit,
    planned: Callable[[int, int], Runs],
    of: Of | None,
    loss: Loss | None,
    seed: int,
    options: Options,
    resume_dir: Folder | None,
) -> Retraining:
    """`planned` takes the numbers of training and of test examples."""
    if not callable(fit):
        raise Refusal("fit must be a function (model, data, seed) that trains the model.")

    def prepared() -> tuple[CallContext, nn.Module, Examples, Runs]:
        with open_context(model, options, attempts) as context:
            questions = context.read(test, "test")
            runs = planned(len(items), len(questions))
            if not ((runs.keep == 0) | (runs.keep == 1)).all():
                raise Refusal("With fit=, keep must be 0 or 1: a data set has no weights.")
            # A fault in the test data should cost no training.
            checked_values(live_gradients(context, questions, Scalar(of, loss)))
            # Under DDP, these are rank 0's until the context ends.
            for kept, taken in zip(start.buffers(), context.runner.model.buffers(), strict=True):
                kept.copy_(taken)
            if resume_dir is not None or context.ranks.size > 1:
                settings = {"call": "retrain with fit", "keep": digest([runs.keep.double()])}
                settings |= {
                    "train": items.fingerprint(),
                    "seed": str(seed),
                    **Asked(of).settings(),
                }
                call = Call(weights_fingerprint(start), {"test": questions}, settings, loss, of)
                context = resumable(context, resume_dir, call, runs.nbytes)
            return context, start, questions, runs

    def trained(start: nn.Module, cell: Cell, advance: Advance) -> Tensors:
        (row,), (repeat,), count = cell.rows, cell.columns, len(runs.keep)
        kept = np.flatnonzero(runs.keep[row].bool()) if row < count else np.arange(len(items))
        own_seed = (seed + repeat + max(row - count, 0) * _SEED_STRIDE) % 2**32
        found = _fitted(fit, copy_of(start), model, items.subset(kept), own_seed, context.device)
        is_frozen = not any(parameter.requires_grad for parameter in found.parameters())
        own = options._replace(params="*" if is_frozen else None, distributed=False, progress=False)

        def values(context: CallContext) -> Tensor:
            return checked_values(live_gradients(context, questions, Scalar(of, loss)))

        advance(1)
        return outcome(found, run_call(found, own, values))

    with attempts_at(model, options) as attempts:
        items, start = OwnItems.of(train, options.collate_fn), copy_of(model)
        context, start, questions, runs = attempts.until_settled(prepared)
        # Outside the context, so that `fit` has the user's own precision, compiling and modes.
        with protected(model, from_anything=True), keeping_random_state([context.device]):
            return runs.taken(context, start, trained)


def _fitted(
    fit: Fit, copy: nn.Module, original: nn.Module, data: Any, seed: int, device: torch.device
) -> nn.Module:
    before, steps = _state(copy), set[bool]()
    writes = [parameter._version for parameter in original.parameters()]
    seed_all(seed, device)
    with (
        outside_the_group(),
        _as_one_process(),
        torch.inference_mode(False),
        torch.enable_grad(),
        register_optimizer_step_post_hook(lambda *_: steps.add(True)),
    ):
        found = fit(copy, data, seed)
    if found is original or writes != [parameter._version for parameter in original.parameters()]:
        raise Refusal("fit trains the original model. Have it train the copy that it is given.")
    if isinstance(found, nn.Module) and found is not copy:
        return found
    if steps and _state(copy) == before:
        raise Refusal(
            "fit takes steps, but leaves the parameters of the copy that it is given unchanged. "
            "Make the optimizer from those, or return the model that was trained, and nothing else."
        )
    return copy


def _state(model: nn.Module) -> str:
    return digest(parameter for parameter in model.parameters() if parameter.requires_grad)


@contextlib.contextmanager
def _as_one_process() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _LAUNCHERS_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)
