"""One recorded forward pass."""

import functools
from dataclasses import dataclass

import torch

from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.forward import Prediction
from gengap_fast.gradients.recorder import Recorder


@dataclass
class Trace:
    batch: Batch
    prediction: Prediction
    recorder: Recorder
    with_labels: bool  # whether the model was given the batch's labels
    model_dtype: torch.dtype

    @functools.cached_property
    def largest_input(self) -> float:
        """Of the last recorded layer: the scale of the values that the output is made from."""
        inputs = (use.call.input for use in reversed(self.recorder.uses))
        last = next(
            (x for x in inputs if x is not None and x.is_floating_point() and x.numel()), None
        )
        return 1.0 if last is None else float(last.detach().abs().max())
