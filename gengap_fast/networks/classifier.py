"""A classifier's logits on a whole data set, with one label for each example."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import Classified, classified, is_labels
from gengap_fast.gradients.losses.per_example import cross_entropy
from gengap_fast.gradients.model.probabilities import require_logits
from gengap_fast.gradients.model.runner import Prediction


class NotAClassifierError(Refusal):
    pass


class Logits(NamedTuple):
    classes: Classified  # of one position
    radius: float  # the largest norm of an input

    def margins(self) -> Tensor:
        return self.classes.gaps()[:, 0]

    def bits(self, log_scale: float = 0.0) -> Tensor:
        """Each example's cross-entropy in bits, with the logits times exp(`log_scale`)."""
        scaled = self.classes.logits * math.exp(min(log_scale, 700))
        values = cross_entropy(self.classes._replace(logits=scaled)) / math.log(2)
        return values.nan_to_num(math.inf, math.inf)


def read_logits(predictions: Iterable[tuple[Batch, Prediction, float]]) -> Logits:
    parts, radius = [], 0.0
    for batch, prediction, largest in predictions:
        labels = prediction.targets
        if not is_labels(labels) or labels.numel() != len(batch):
            raise NotAClassifierError(
                f"The bounds are on a classifier's test error, so {batch.source} needs one integer "
                "label for each example."
            )
        if prediction.output.numel() == len(batch):
            require_logits(prediction.probabilities)
        parts.append(classified(prediction.logits.detach(), labels, batch))
        radius = max(radius, largest)
    logits, labels, weights = (torch.cat([part[k] for part in parts]) for k in range(3))  # type: ignore[misc]
    return Logits(Classified(logits, labels, weights, parts[0].class_axis), radius)
