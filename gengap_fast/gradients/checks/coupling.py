"""Refuses a loss under which an example has no gradient of its own.

Each example's loss is taken alone, where a contrastive loss is zero and a weighted mean has lost
its weight. So the loss is first tried on a batch, as it runs in training.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import norms, row_peaks
from gengap_fast.gradients.checks.loss_trials import LossTrial
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS
from gengap_fast.gradients.model.standard_losses import STANDARD_LOSSES

_WAY_OUT = "If each example's loss alone is what you mean, pass batch_size=1."


def is_torchs_own(function: Loss) -> bool:
    # By identity, as a user's loss need not be hashable.
    is_function = any(function is standard for standard in STANDARD_LOSSES)
    return is_function or type(function).__module__ == nn.MSELoss.__module__


def require_separable(trial: LossTrial, precision: torch.dtype) -> None:
    tolerance = tolerances.COUPLING.of(precision)
    everyone = list(range(len(trial.batch)))
    whole = _attempt(trial.value, everyone)
    # A loss that fails here is written for one example. A random one is reported elsewhere.
    if whole is None or _differ(trial.value(everyone), whole, tolerance / 100):
        return
    slopes = _attempt(trial.slopes, torch.zeros(len(everyone), dtype=torch.bool))
    alone = _attempt(trial.slopes_alone)
    if _bends_with_copies(trial, max(tolerance, tolerances.COPIES)) or (
        slopes is not None and _follows_others(trial, slopes, alone, tolerance)
    ):
        raise Refusal(
            f"{trial.name} couples the examples of a batch: one's gradient changes with the "
            "others, as under a contrastive, ranking or root-mean-square loss. So none has a "
            "gradient of its own. Use a loss that is a sum or a mean over examples, with any "
            f"negatives inside each example. {_WAY_OUT}"
        )
    if slopes is not None and alone is not None and _is_reweighted(trial, slopes, alone, tolerance):
        raise Refusal(
            f"{trial.name} weighs the examples of a batch against each other, and for one example "
            "alone that weight cancels. If it divides by the sum of their weights, use fixed "
            "weights and divide by the number of examples. Check also that outputs and targets "
            f"have one shape. {_WAY_OUT}"
        )


def _bends_with_copies(trial: LossTrial, tolerance: float) -> bool:
    """Whether the loss on k copies of an example is nonlinear in k, as InfoNCE's log k is."""
    for row in range(min(3, len(trial.batch))):
        found = _attempt(lambda r: torch.stack([trial.value([r] * k) for k in (1, 2, 3)]), row)
        if found is not None and found.isfinite().all() and found.any():
            one, two, three = found.double().tolist()
            return bool(abs(one - 2 * two + three) > tolerance * (float(found.abs().max()) + 0.1))
    return False


def _follows_others(
    trial: LossTrial, slopes: Tensor, alone: Tensor | None, tolerance: float
) -> bool:
    if alone is not None and slopes.nan_to_num(0).any() and not alone.nan_to_num(0).any():
        return True
    half = (
        torch.randperm(len(slopes), generator=torch.Generator().manual_seed(0), device="cpu") % 2
        == 0
    )
    for changed in (half, ~half):
        found = _attempt(trial.slopes, changed)
        if found is not None and _differ(found[~changed], slopes[~changed], tolerance):
            return True
    return False


def _is_reweighted(trial: LossTrial, slopes: Tensor, alone: Tensor, tolerance: float) -> bool:
    """Whether the batch rescales examples' gradients by factors that no label count explains."""
    tolerance = max(tolerance, tolerances.WEIGHTS)
    together, alone = (side.reshape(len(side), -1).double().cpu() for side in (slopes, alone))
    factors = (together * alone).sum(1) / alone.square().sum(1)
    is_multiple = row_peaks(together - factors[:, None] * alone) < tolerance * row_peaks(together)
    peaks = row_peaks(alone).nan_to_num(0, 0)
    clear = is_multiple & (peaks > tolerances.CLEAR_GRADIENT * peaks.max())
    shares = [(factors / count.cpu().clamp_min(1))[clear] for count in trial.counts(slopes)]
    return bool(shares and clear.any()) and all(
        share.max() - share.min() > tolerance * share.abs().max() for share in shares
    )


def _attempt(run: Callable[..., Tensor], *arguments: Any) -> Tensor | None:
    try:
        return run(*arguments)
    except (*USER_CODE_ERRORS, TypeError, AttributeError):
        return None


def _differ(first: Tensor, second: Tensor, tolerance: float) -> bool:
    first, second = (side.nan_to_num(0, 0, 0) for side in (first, second))
    return bool(norms(first - second) > tolerance * norms(second))
