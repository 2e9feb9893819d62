"""One recorded forward pass."""

import contextlib
import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import FLOATS, norms
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.capture.lessons import Lessons, Restart
from gengap_fast.gradients.capture.recorder import Recorder
from gengap_fast.gradients.model.lengths import differing_axis
from gengap_fast.gradients.model.runner import USER_CODE_ERRORS, ModelRunner, Prediction


@dataclass
class Trace:
    batch: Batch
    prediction: Prediction
    recorder: Recorder
    with_labels: bool  # whether the model was given the batch's labels
    runner: ModelRunner
    is_channels_last: bool
    lessons: Lessons
    scalars: Tensor | None = None  # those that were last differentiated

    @property
    def precision(self) -> torch.dtype:
        """The coarsest dtype that the pass computed in, as under the model's own autocast."""
        dtypes = self.recorder.dtypes | {self.runner.model_dtype}
        return max(dtypes & FLOATS, key=lambda dtype: torch.finfo(dtype).eps)

    def again(self, positions: list[int], is_channels_last: bool = False) -> Prediction:
        """A plain pass over some of the batch's examples, which records nothing."""
        prediction = self._predict(positions, is_channels_last)
        if axis := self.length_axis(positions, prediction.output.detach()):
            self.lessons.length_axis = axis
            raise Restart
        return prediction

    def length_axis(self, positions: list[int], output: Tensor) -> int:
        """The axis on which `output` is only the start of what these examples had in the batch."""
        whole = self.prediction.output.detach()
        axis = differing_axis(output, whole)
        if not axis or output.shape[axis] > whole.shape[axis]:
            return 0
        start = whole[positions].narrow(axis, 0, output.shape[axis]).nan_to_num(0, 0, 0)
        error = norms(output.nan_to_num(0, 0, 0) - start)
        is_start = error <= tolerances.OUTPUTS[self.precision].far * norms(start)
        # An axis that grows with the number of examples pairs them, and is no length.
        is_length = is_start and not differing_axis(output, self._predict(2 * positions).output)
        return axis if is_length else 0

    def _predict(self, positions: list[int], is_channels_last: bool = False) -> Prediction:
        part = self.batch.take(positions)
        try:
            with _saving_copies() if self.recorder.copies_inputs else contextlib.nullcontext():
                return self.runner.predict(part, self.with_labels, is_channels_last)
        except USER_CODE_ERRORS as error:
            if len(part) > 1 or len(self.batch) == 1 or isinstance(error, torch.OutOfMemoryError):
                raise
            raise Refusal(
                f"Examples interact, or need company: the model runs on a batch, but not on "
                f"{part.name(0)} alone ({type(error).__name__}: {error}). Look for batch norm "
                "with track_running_stats=False, or other code that needs several examples."
            ) from error

    @functools.cached_property
    def largest_input(self) -> float:
        """The largest magnitude in the last recorded layer's input, as a scale for the output."""
        inputs = (use.call.input for use in reversed(self.recorder.uses))
        last = next(
            (x for x in inputs if x is not None and x.is_floating_point() and x.numel()), None
        )
        return 1.0 if last is None else float(last.detach().abs().max())


def _saving_copies() -> contextlib.AbstractContextManager[None]:
    """Makes autograd save copies, for a model that overwrites a layer's input in place."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved if isinstance(saved, torch.nn.Parameter) else saved.detach().clone(),
        lambda saved: saved,
    )
