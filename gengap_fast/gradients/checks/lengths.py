"""Finds an output that follows its examples' lengths, before a loss meets longer targets."""

from torch import Tensor

from gengap_fast.data.batches import Batch, joined
from gengap_fast.data.classes import IGNORED_LABEL, class_axes, is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import leaves
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.capture.mixing.flow import Mixing
from gengap_fast.gradients.capture.trace import Trace
from gengap_fast.gradients.checks.output_check import interaction
from gengap_fast.gradients.losses.objectives import Objective
from gengap_fast.gradients.model.lengths import differing_axis, ends, is_by_position

_TRIED = 64


def find_length_axis(
    capture: Capture, trace: Trace, examples: Examples, objective: Objective
) -> int:
    """The output's axis that is as long as the batch's longest example, or 0."""
    output, targets, own_loss, *_ = trace.prediction
    is_fixed = len(trace.batch) > 1 and trace.recorder.flow.mixing == Mixing.NONE
    fitting = [k for k, leaf in enumerate(leaves(targets)) if is_by_position(leaf, trace.batch)]
    if is_fixed or own_loss or not fitting:
        return 0
    batch = _of_several_lengths(examples, fitting[0])
    lengths = _lengths(target := leaves(batch.targets)[fitting[0]])
    rows = [int(lengths.argmin()), int(lengths.argmax())]
    shortest, longest = (trace.runner.predict(batch.take([row])).output.detach() for row in rows)
    if axis := differing_axis(shortest, longest):
        if len(trace.batch) == 1:
            return axis
        # Examples that also interact must not run alone unasked.
        pair = capture.trace(batch.take(rows), objective)
        reruns = [([0], shortest), ([1], longest)]
        if not any(pair.length_axis(*rerun) for rerun in reruns) and (
            fault := interaction(pair, reruns)
        ):
            raise fault
        return axis
    # All are of one length. If the labels end there, the rest is padding.
    if is_labels(target) and (target[:, -1] == IGNORED_LABEL).all():
        axes = [k for k in range(1, output.ndim) if longest.shape[k] == ends(target).max()]
        return axes[0] if axes and not class_axes(longest, target[:1]) else 0
    return 0


def _of_several_lengths(examples: Examples, place: int) -> Batch:
    """The first examples. If their targets at `place` all end alike, also the next that differs."""
    first = examples.first(_TRIED)
    lengths = _lengths(leaves(first.targets)[place])
    if len(first) == _TRIED and (lengths == lengths[0]).all():
        for batch in examples.batches(_TRIED, range(_TRIED, len(examples))):
            if len(rows := (_lengths(leaves(batch.targets)[place]) != lengths[0]).nonzero()):
                return joined([first, batch.take(rows[0].tolist())])
    return first


def _lengths(target: Tensor) -> Tensor:
    """A guess at each example's length. `ends` alone gives a full one that of one entry fewer."""
    last, starts = target[:, -1].reshape(len(target), -1), ends(target)
    is_padding = (last == 0).all(1) | (last == IGNORED_LABEL).all(1)
    return starts + ((starts == target.shape[1] - 1) & ~is_padding)
