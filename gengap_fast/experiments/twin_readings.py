"""What is measured along a pair of twin runs."""

import math

import numpy as np
import torch
from torch import Tensor

from gengap_fast.experiments.run import Run
from gengap_fast.gradients.batches import Batch
from gengap_fast.gradients.forward import Prediction
from gengap_fast.metrics.layer_norms import compare_layers, layer_norms
from gengap_fast.metrics.moments import Floats
from gengap_fast.metrics.ratios import gradient_ratios, stored_values
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.sources import read_source


def layer_distances(run: Run, others: list[Run], sample: Batch | None) -> list[Floats]:
    """From `run` to each of the others. With a `sample`, between the folded layers."""

    def weights(one: Run) -> list[Tensor]:
        return default_layers(one) if sample is None else one.folded_weights(sample)

    own = weights(run)
    return [
        np.zeros(len(own)) if other is run else compare_layers(own, weights(other)).distance
        for other in others
    ]


def default_layers(run: Run) -> list[Tensor]:
    return [layer.tensors[0] for layer in paired_layers([read_source(run.model, "model")], None)]


def euclidean_distance(a: Run, b: Run) -> float:
    return math.hypot(*compare_layers(a.parameters(), b.parameters()).euclidean)


class StepWatch:
    """ζ at each step of a run, and the largest gradient and loss that it meets."""

    def __init__(self, run: Run, is_classifier: bool) -> None:
        self._is_classifier = is_classifier
        self._layers = default_layers(run)
        chosen = set(map(id, self._layers))
        self._others = [p for p in run.parameters() if id(p) not in chosen]
        self._zetas: list[float] = []
        self.largest_gradient = self.largest_loss = 0.0

    def __call__(self, prediction: Prediction) -> None:
        weights = [weight for weight in self._layers if weight.grad is not None]
        gradients = [
            stored_values("A parameter", gradient) if gradient.is_sparse else gradient
            for p in (*weights, *self._others)
            if (gradient := p.grad) is not None
        ]
        norms, count = layer_norms([*weights, *gradients]), len(weights)
        self._zetas.append(gradient_ratios(norms[count : 2 * count], norms[:count]).sum())
        self.largest_gradient = max(self.largest_gradient, math.hypot(*norms[count:]))
        if self._is_classifier:
            self.largest_loss = max(self.largest_loss, _largest_bits(prediction))

    def mean_zeta(self) -> float:
        """Since it was last asked for."""
        zetas, self._zetas = self._zetas, []
        return float(np.mean(zetas))


def _largest_bits(prediction: Prediction) -> float:
    labels = prediction.targets.reshape(-1, 1).long()
    logits = prediction.output.detach().reshape(len(labels), -1)
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    return -float(logits.log_softmax(1).gather(1, labels.clamp_min(0)).min()) / math.log(2)
