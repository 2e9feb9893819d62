"""What is measured along a pair of twin runs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.networks.layers import read_layers
from gengap_fast.trainer.run import Run
from gengap_fast.weights.layer_norms import compare_layers, start_norms
from gengap_fast.weights.layers import paired_layers
from gengap_fast.weights.moments import Floats
from gengap_fast.weights.ratios import gradient_ratios, stored_values
from gengap_fast.weights.sources import read_source

_MOST_KEPT_LOGITS = 1 << 20


def layer_distances(run: Run, others: list[Run], sample: Batch | None) -> list[Floats]:
    """The distances by layer from `run` to each of `others`.

    With a `sample` batch, batch norm is first folded into the layers.
    """

    def weights(one: Run) -> list[Tensor]:
        return (
            default_layers(one, as_stored=False) if sample is None else _folded_weights(one, sample)
        )

    own = weights(run)
    return [
        np.zeros(len(own)) if other is run else compare_layers(own, weights(other)).distance
        for other in others
    ]


def _folded_weights(run: Run, sample: Batch) -> list[Tensor]:
    frozen = [p for p in run.parameters() if not p.requires_grad]
    for parameter in frozen:
        parameter.requires_grad = True
    with run.in_eval_mode():
        layers, _ = read_layers(run.runner, {}, sample)
    for parameter in frozen:
        parameter.requires_grad = False
    return [layer.weight for layer in layers]


def default_layers(run: Run, *, as_stored: bool) -> list[Tensor]:
    layers = paired_layers([read_source(run.model, "model")], None, as_stored=as_stored)
    return [layer.tensors[0] for layer in layers]


def euclidean_distance(a: Run, b: Run) -> float:
    return math.hypot(*compare_layers(a.parameters(), b.parameters()).euclidean)


class StepWatch:
    """ζ at each step of a run, and the largest gradient and loss that it meets.

    Small operations are slow between a model's passes, so steps are kept and reduced together.
    """

    def __init__(self, run: Run, is_classifier: bool) -> None:
        self._is_classifier = is_classifier
        self._layers = default_layers(run, as_stored=True)
        chosen = set(map(id, self._layers))
        self._others = [p for p in run.parameters() if id(p) not in chosen]
        self._norms: list[tuple[int, Callable[[], Floats]]] = []
        self._logits: list[Tensor] = []
        self._labels: list[Tensor] = []
        self.largest_gradient = self.largest_loss = 0.0

    def __call__(self, predictions: list[Prediction]) -> None:
        weights = [weight for weight in self._layers if weight.grad is not None]
        gradients = [
            stored_values("A parameter", gradient) if gradient.is_sparse else gradient
            for p in (*weights, *self._others)
            if (gradient := p.grad) is not None
        ]
        self._norms.append((len(weights), start_norms([*weights, *gradients])))
        for prediction in predictions if self._is_classifier else ():
            self._logits.append(prediction.output.detach())
            self._labels.append(prediction.targets)
            if len(self._logits) * prediction.output.numel() > _MOST_KEPT_LOGITS:
                self._reduce_losses()

    def end_epoch(self) -> float:
        """Brings the largest values up to date, and gives the epoch's mean ζ."""
        zetas = []
        for count, read in self._norms:
            norms = read()
            zetas.append(gradient_ratios(norms[count : 2 * count], norms[:count]).sum())
            self.largest_gradient = max(self.largest_gradient, math.hypot(*norms[count:]))
        self._norms = []
        if self._logits:
            self._reduce_losses()
        return float(np.mean(zetas))

    def _reduce_losses(self) -> None:
        labels = torch.cat(self._labels).reshape(1, -1).long().clamp_min(0)
        # With the examples on the last axis, the softmax is vectorized over them.
        logits = torch.cat(self._logits).reshape(labels.numel(), -1).T.contiguous()
        if len(logits) == 1:
            logits = torch.cat([torch.zeros_like(logits), logits])
        nats = -float(logits.log_softmax(0).gather(0, labels).min())
        self.largest_loss = max(self.largest_loss, nats / math.log(2))
        self._logits, self._labels = [], []
