"""Computes the Gram matrix, diagonalizes it and calibrates the damping."""

import torch

from gengap_fast.common.memory import require_room, size_text
from gengap_fast.common.messages import Refusal, warn
from gengap_fast.curvature.held_out import HELD_OUT, TRAINING_LOSS, usable_gap
from gengap_fast.curvature.kernel.curves import INSTEAD, Margin, OfMargins
from gengap_fast.curvature.kernel.damping import calibrate
from gengap_fast.curvature.kernel.reading import read_curves
from gengap_fast.curvature.kernel.steps import Steps
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.reductions import WholeMatrix
from gengap_fast.gradients.engine.tiling import reduce_tiles
from gengap_fast.gradients.losses.objectives import Objective, Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.storage.records import Record, Tensors

# Bytes for each entry of K. In memory: five float64 matrices at once, and two more for the data and
# what the allocator holds on to. In a resume folder: K's tiles and the two matrices that are kept.
_BYTES_AN_ENTRY, _STORED_BYTES_AN_ENTRY = 56, 24


def require_fit_for_kernel(context: CallContext, count: int) -> None:
    """Refuses what is known to fail before the model has run."""
    if (dtype := context.runner.model_dtype) not in (torch.float32, torch.float64):
        raise Refusal(
            f'"kernel" solves with products of gradients, which {dtype} rounds too much. Use '
            "model.float()."
        )
    what, size = f"The kernel of {count:,} examples", _BYTES_AN_ENTRY * count**2
    require_room(what, size, context.device, INSTEAD)
    if size > context.budget:
        raise Refusal(
            f"{what} needs {size_text(size)}, and max_memory allows {size_text(context.budget)}. "
            f'Pass max_memory="{-(-size // 10**6)}MB". Or: {INSTEAD}'
        )


def stored_bytes(count: int) -> int:
    return _STORED_BYTES_AN_ENTRY * count**2


def fit_kernel(
    context: CallContext,
    examples: Examples,
    loss: Loss | None,
    held_out: Examples | None,
    is_calibrated: bool,
) -> Record:
    curves = read_curves(context, examples, loss)
    residuals, curvatures = curves.slopes(curves.values)
    if not curvatures.any():
        raise Refusal(
            f'The loss has no curvature at any example of {examples.source}, so "kernel" has no '
            'Newton step to take. Use "ekfac", from fit_curvature with fisher="empirical".'
        )
    gap = None if held_out is None else usable_gap(context, examples, held_out, loss)
    gram = residuals.new_zeros(len(examples), len(examples))
    live = live_gradients(context.within("gram"), examples, curves.objective)
    reduce_tiles("Gram matrix", live, live, WholeMatrix(gram, mirrored=True))
    if not (curvatures * gram.diagonal()).any():
        raise Refusal(
            f'No example of {examples.source} has a gradient, so "kernel" has no Newton step to '
            "take. Choose params that the output depends on at these weights."
        )

    # Smaller batches could not help if the device runs out of memory from here on.
    context.attempts.at_once = 0

    def solved(_: object) -> Tensors:
        steps = Steps.of(gram, residuals, curvatures)
        least = steps.least_damping(gram, context.dtype)
        found = calibrate(gram, steps, curves, gap, least, context.dtype) if is_calibrated else ()
        return steps._asdict() | {"found": gram.new_tensor([least, *found])}

    # On one rank, as two might round differently.
    with context.progress_bar("Eigenvectors and damping", 1) as advance:
        ((_, tensors),) = context.ranks.map(solved, [None], is_long=True)
        advance(1 / context.ranks.size)
    least, *found = tensors.pop("found").tolist()
    number = "margin" if isinstance(curves, OfMargins) else "output"
    fields = {"form": "kernel", "number": number, "least damping": least}
    if found:
        damping, is_held_out, is_cut_short = found
        fields |= {"damping": damping, "calibration": HELD_OUT if is_held_out else TRAINING_LOSS}
        if is_cut_short:
            warn(
                f"The training loss calls for a damping below {least:.3g}, where rounding would "
                "show. So the kernel takes that one, and its scores may be too small. "
                + _wider(context, "Pass damping= to choose one")
            )
    return Record(fields, tensors).to(context.device)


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
            + _wider(context, f"Raise damping to {1.01 * least:.3g}")
        )
    return damping


def _wider(context: CallContext, advice: str) -> str:
    return advice + ("." if context.dtype == torch.float64 else ", or use model.double().")
