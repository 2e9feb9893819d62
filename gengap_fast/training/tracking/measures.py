"""A tracked monitor's own probes: the validation loss, and the gradient noise of a step."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.held_out import counted_losses
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.reading import Data, read_examples
from gengap_fast.data.trees import map_tensors
from gengap_fast.gradients.engine.context import CallContext, Options, run_call
from gengap_fast.gradients.engine.ranks import all_ranks_come, joined
from gengap_fast.gradients.engine.sharded import has_shards
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.metrics.noise import GradientNoise, gradient_noise
from gengap_fast.training.tracking.tracker import OTHER_LOSS, Tracker
from gengap_fast.weights.shards import local_part


def require_arguments(validation: Data | None, loss: Loss | None, forward: Any) -> None:
    Scalar("loss", loss)
    if forward is not None and not callable(forward):
        raise Refusal("forward must be a function (model, inputs) -> output.")
    if isinstance(validation, Iterator):
        raise Refusal("validation is an iterator, and is read many times. Pass a list of it.")
    if validation is not None:
        read_examples(validation, "validation").close()


class Measures:
    """The ranks of a sharded model take them together. Under DDP, each takes its own."""

    def __init__(self, model: nn.Module, tracker: Tracker) -> None:
        self._model, self._tracker = model, tracker

    def noise(self) -> GradientNoise | None:
        tracker, is_shared = self._tracker, self._is_shared()
        with joined(self._network, is_shared) as ranks:
            own = [_on_host(batch) if is_shared else batch for batch in tracker.batches()]
            batches = list(itertools.chain(*ranks.gather(own)))
        if sum(sizes := [*map(len, batches)]) < 2:
            return None
        numbers = torch.arange(sum(sizes), device="cpu").split(sizes)
        data = Examples.of(*(replace(b, rows=k) for b, k in zip(batches, numbers, strict=True)))
        options: dict[str, Any] = {"loss": tracker.loss, "forward": tracker.forward}
        return gradient_noise(self._network, data, progress=False, distributed=is_shared, **options)

    def loss(self, validation: Data) -> float:
        (tracker := self._tracker).passes.flush()

        def work(context: CallContext) -> float:
            if tracker.unreadable == OTHER_LOSS:
                raise Refusal(f"The validation loss is not known, as {OTHER_LOSS}.")
            if tracker.has_seen_changes and tracker.forward is None:
                raise Refusal(
                    "The loop changes its inputs, and validation data may need the same. Pass "
                    "forward= to track, which is lambda model, x: model(x) if it only augments."
                )
            losses = counted_losses(context, context.read(validation, "validation"), tracker.loss)
            return float(losses.mean())

        options = Options(tracker.forward, distributed=self._is_shared())
        try:
            return run_call(self._network, options, work)
        except Refusal:
            if all(local_part(own).isfinite().all() for own in self._model.parameters()):
                raise
            return math.nan

    @property
    def _network(self) -> nn.Module:
        return self._model if self._tracker.forward else self._tracker.passes.network

    def _is_shared(self) -> bool:
        if (is_sharded := has_shards(self._network)) and not self._do_all_track:
            raise Refusal("The model is sharded, so every rank must call track.")
        return is_sharded

    @functools.cached_property
    def _do_all_track(self) -> bool:
        return all_ranks_come()


def _on_host(batch: Batch) -> Batch:
    inputs, targets = map_tensors(
        lambda x: Tensor.to(x.detach(), "cpu", copy=True), (batch.inputs, batch.targets)
    )
    return replace(batch, inputs=inputs, targets=targets)
