"""Takes some questions' derivatives from the end of a run back to its start."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gengap_fast.curvature.exact.derivatives import derivatives
from gengap_fast.data.examples import Examples
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.statistics import ThroughStatistics
from gengap_fast.retraining.stops import FirstOrderStops
from gengap_fast.retraining.taped import TapedRun, TapedStep
from gengap_fast.retraining.updates import Adjoints

# On a CPU, a larger step is faster one question at a time, which stays in the cache.
_BATCHED_BYTES = 4 << 20


class ReversePass:
    """Each question is the mean test scalar of some examples. They share each step's graph."""

    def __init__(self, course: Course, questions: Sequence[Examples]) -> None:
        self._course, self._questions = course, questions
        shape = len(questions), len(course.train)
        self.slopes = torch.zeros(shape, dtype=torch.float64, device=course.context.device)
        self.values = torch.zeros(len(questions), dtype=torch.float64, device="cpu")
        is_small = course.losses.plan.pass_bytes * course.recipe.batch_size <= _BATCHED_BYTES
        self._is_batched = len(questions) > 1 and (is_small or not self.slopes.is_cpu)
        self._adjoints: list[Adjoints] = []
        self._statistics: dict[int, Tensor] = {}

    def start(self, run: TapedRun) -> None:
        """Starts the pass with the questions' gradients at the trained model, which `run` holds."""
        buffers = (buffer for buffer in run.model.buffers() if id(buffer) in run.averaged)
        leaves = {id(buffer): buffer.clone().requires_grad_() for buffer in buffers}
        inputs, size = [*run.trained(), *leaves.values()], self._course.questions.batch_size
        sums = [tensor.new_zeros(len(self._questions), *tensor.shape) for tensor in inputs]
        for number, examples in enumerate(self._questions):
            for batch in examples.by_shape().batches(size):
                with FirstOrderStops(), ThroughStatistics(leaves):
                    share = self._course.values(run, batch).sum() / len(examples)
                self.values[number] += share.item()
                for total, part in zip(sums, derivatives([share], inputs, [None]), strict=True):
                    if part is not None:
                        total[number] += part
        count = len(sums) - len(leaves)
        self._adjoints = list(map(Adjoints, sums[:count]))
        self._statistics = dict(zip(leaves, sums[count:], strict=True))

    def undo(self, step: TapedStep) -> None:
        outputs, seeds = [], []
        for gradient, update, own in zip(step.gradients, step.updates, self._adjoints, strict=True):
            if update is not None and gradient is not None:
                outputs.append(gradient.to_dense())
                seeds.append(update.reverse(own))
        for buffer, share, value in reversed(step.statistics):
            outputs.append(value)
            seeds.append(self._statistics[buffer] * share)
            self._statistics[buffer] *= 1 - share
        live = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
        if not live:
            return
        ends, slopes = zip(*live, strict=True)
        *parts, by_weight = self._pulled(ends, slopes, step.inputs)
        for own, part in zip(self._adjoints, parts, strict=True):
            if part is not None:
                own.weight += part
        if by_weight is not None:
            self.slopes[:, step.rows] += by_weight

    def _pulled(
        self, outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor | None]:
        if self._is_batched:
            try:
                return torch.autograd.grad(
                    outputs, inputs, seeds, True, allow_unused=True, is_grads_batched=True
                )
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:
                # Some operation has no batched form. The loop below meets any real error again.
                self._is_batched = False
        found = [derivatives(outputs, inputs, own) for own in zip(*seeds, strict=True)]
        return [None if own[0] is None else _stacked(own) for own in zip(*found, strict=True)]


def _stacked(parts: Sequence[Tensor]) -> Tensor:
    return parts[0][None] if len(parts) == 1 else torch.stack(list(parts))
