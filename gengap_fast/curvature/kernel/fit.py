"""Computes the Gram matrix or its landmarks' columns, diagonalizes, and calibrates the damping."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.memory import more_memory, require_room, size_text
from gengap_fast.common.messages import Refusal, warn
from gengap_fast.curvature.held_out import HELD_OUT, TRAINING_LOSS, usable_gap
from gengap_fast.curvature.kernel.curves import Curves, Margin, NoKernelError, OfMargins
from gengap_fast.curvature.kernel.damping import Start, calibrate, least_damping
from gengap_fast.curvature.kernel.likeness import is_same_kind
from gengap_fast.curvature.kernel.reading import read_curves
from gengap_fast.curvature.kernel.steps import ExactSteps, LandmarkSteps, Steps
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.reductions import WholeMatrix
from gengap_fast.gradients.engine.tiling import reduce_tiles, squared_norms
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record, Tensors

# Bytes for each entry of a square matrix that is diagonalized: five float64 copies at once, and two
# more for the data and what the allocator holds on to.
_SQUARE_BYTES = 56
# How many of K's columns show its rounding.
_TRIED_COLUMNS = 16
# A test set is compared with the training set if it lowers the damping this many times.
_SUSPECT = 2


class HeldOut(NamedTuple):
    losses: Callable[[], Tensor]
    in_doubt: Examples | None = None  # the data, unless the user says that it is of train's kind


def _landmark_count(count: int, rank: int | None) -> int | None:
    return rank if rank and rank < count else None


def fit_bytes(count: int, rank: int | None) -> int:
    rank = _landmark_count(count, rank)
    return 8 * count * rank + _SQUARE_BYTES * rank**2 if rank else _SQUARE_BYTES * count**2


def stored_bytes(count: int, rank: int | None) -> int:
    """In a resume folder: K's tiles, and the matrices that are kept."""
    rank = _landmark_count(count, rank)
    return 16 * count * rank if rank else 24 * count**2


def require_fit_for_kernel(
    context: CallContext, count: int, rank: int | None, within_budget: bool = True
) -> None:
    """Refuses what is known to fail before the model has run."""
    if (dtype := context.runner.model_dtype) not in (torch.float32, torch.float64):
        raise NoKernelError(
            f'"kernel" solves with products of gradients, which {dtype} rounds too much. Use '
            "model.float()."
        )
    what, size = f"The kernel of {count:,} examples", fit_bytes(count, rank)
    less = 'Use fit_curvature(kind="kernel") with a lower rank=, or curvature="ekfac".'
    require_room(what, size, context.device, less)
    if within_budget and size > context.budget:
        raise Refusal(
            f"{what} needs {size_text(size)}, and max_memory allows {size_text(context.budget)}. "
            f"Pass {more_memory(size)}. Or: {less}"
        )


def fit_kernel(
    context: CallContext,
    examples: Examples,
    rank: int | None,
    loss: Loss | None,
    held_out: HeldOut | None,
    is_calibrated: bool,
    is_auto: bool = False,
) -> Record:
    """Fits a kernel, or takes it from the resume folder."""
    if kept := context.store.kept("kernel"):
        return kept
    curves = read_curves(context, examples, loss)
    is_straight = curves.are_mostly_straight()
    if (is_straight and is_auto) or not curves.slopes(curves.values)[1].any():
        raise NoKernelError(
            f'The loss has no curvature at most examples of {examples.source}, so "kernel" has no '
            'Newton step to take. Use "ekfac", from fit_curvature with fisher="empirical".'
        )
    gap = usable_gap(context, curves.counted_losses(), held_out.losses()) if held_out else None
    # Here, so that every rank sees a refusal.
    start = Start.of(curves) if is_calibrated else None
    rank = _landmark_count(len(examples), rank)
    tried, diagonalized = _products(context, examples, curves, rank)
    # Smaller batches could not help if the device runs out of memory from here on.
    context.attempts.at_once = 0

    def solved(_: object) -> Tensors:
        least = least_damping(steps := diagonalized(), tried, context.dtype)
        found = calibrate(steps, curves, start, gap, least) if start else ()
        return steps._asdict() | {"found": tried.new_tensor([least, *found])}

    # On one rank, as two might round differently.
    with context.progress_bar("Eigenvectors and damping", 1) as advance:
        ((_, tensors),) = context.ranks.map(solved, [None], is_long=True)
        advance(1 / context.ranks.size)
    least, *found = tensors.pop("found").tolist()
    number = "margin" if isinstance(curves, OfMargins) else "output"
    fields = {"form": "kernel", "number": number, "least damping": least, "rank": rank}
    if found:
        trained, is_cut_short, held = found
        test = held_out.in_doubt if held_out and 0 < _SUSPECT * held < trained else None
        if test is not None and not is_same_kind(context, examples, test, curves.objective):
            held = 0
        # Where Newton steps overshoot, no damping makes their sizes right.
        calibration = None if is_straight else HELD_OUT if held else TRAINING_LOSS
        fields |= {"damping": held or trained, "calibration": calibration}
        if is_cut_short and not held:
            warn(
                f"The training loss calls for a damping below {least:.3g}, where rounding would "
                "show. So the kernel takes that one, and its scores may be too small. "
                + _wider(context, "Pass damping= to choose one")
            )
    return context.store.stage("kernel", lambda: Record(fields, tensors).to(context.device))


def _products(
    context: CallContext, examples: Examples, curves: Curves, rank: int | None
) -> tuple[Tensor, Callable[[], Steps]]:
    """Computes K, or its landmarks' columns. Gives a few questions, and what diagonalizes it."""
    residuals, curvatures = curves.slopes(curves.values)
    columns = residuals.new_zeros(len(examples), rank or len(examples))
    few = slice(None, None, -(-columns.shape[1] // _TRIED_COLUMNS))
    live = live_gradients(context.within("gram"), examples, curves.objective)
    if rank is None:
        reduce_tiles("Gram matrix", live, live, WholeMatrix(columns, mirrored=True))
        _require_gradients(examples, curvatures * columns.diagonal())
        return columns[:, few], functools.partial(ExactSteps.of, columns, residuals, curvatures)
    squares = squared_norms(live_gradients(context.within("norms"), examples, curves.objective))
    _require_gradients(examples, curvatures * squares)
    # Stored, as a resumed call's rounding could choose others.
    choose = functools.partial(_landmarks, curves.importance() * squares, rank)
    stage = context.store.stage("landmarks", lambda: context.ranks.from_first(choose))
    landmarks = stage.tensors["rows"].cpu()
    chosen = live_gradients(live.context, examples.select(landmarks), curves.objective)
    reduce_tiles("Gram matrix", live, chosen, WholeMatrix(columns))
    landmarks = landmarks.to(context.device)
    parts = columns, landmarks, squares, residuals, curvatures, context.dtype
    return columns[landmarks, few], functools.partial(LandmarkSteps.of, *parts)


def _landmarks(importance: Tensor, rank: int) -> Record:
    """A draw without replacement, in proportion to `importance`."""

    keys = torch.empty(len(importance), dtype=importance.dtype, device="cpu")
    keys.exponential_(generator=torch.Generator().manual_seed(0))
    return Record({}, {"rows": (importance.cpu() / keys).topk(rank).indices.sort().values})


def _require_gradients(examples: Examples, traces: Tensor) -> None:
    if not traces.any():
        raise NoKernelError(
            f'No example of {examples.source} has a gradient, so "kernel" has no Newton step to '
            "take. Choose params that the output depends on at these weights."
        )


def fitted_objective(record: Record, loss: Loss | None) -> Objective:
    """What gives the numbers whose gradients the kernel was made of."""
    return Margin(loss) if record.fields["number"] == "margin" else Scalar("output", loss)


def checked_damping(context: CallContext, record: Record, damping: float | None) -> float:
    """The user's damping, or else the calibrated one."""
    if damping is None:
        return float(record.fields["damping"])
    if damping < (least := record.fields["least damping"]):
        raise Refusal(
            f"At damping={damping:g} the kernel is singular to rounding. "
            + _wider(context, f'Raise damping to {1.01 * least:.3g}, pass curvature="ekfac"')
        )
    return damping


def _wider(context: CallContext, advice: str) -> str:
    return advice + ("." if context.dtype == torch.float64 else ", or use model.double().")
