"""The ordinary run, with each step's graph kept so that it can be differentiated."""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.progress import Advance
from gengap_fast.curvature.exact.derivatives import Parts
from gengap_fast.data.batches import Batch
from gengap_fast.gradients.model.graph import prepare_backward
from gengap_fast.gradients.model.runner import Prediction
from gengap_fast.retraining.course import Course
from gengap_fast.retraining.places import Places
from gengap_fast.retraining.statistics import Averaged, NotingStatistics
from gengap_fast.retraining.stops import FirstOrderStops
from gengap_fast.retraining.updates import Update, clipped, require_differentiable, taken_update
from gengap_fast.trainer.run import Run
from gengap_fast.trainer.steps import Step


class TapedStep(NamedTuple):
    rows: Tensor
    inputs: list[Tensor]  # the trained parameters as they were, and then the examples' weights
    gradients: Parts  # with their graph
    statistics: list[Averaged]
    updates: list[Update | None]  # None for a parameter that had no gradient


class TapedRun(Run):
    def __init__(self, course: Course) -> None:
        super().__init__(course.recipe, course.start, torch.ones(len(course.train), device="cpu"))
        require_differentiable(self.optimizer)
        self._places = Places(self.model, self.trained())
        self._has_statistics = any(x.is_floating_point() for x in self.model.buffers())
        self.averaged: set[int] = set()  # the buffers that batch norm has written, by id
        self._last: TapedStep

    def taped(self, steps: Iterable[Step], advance: Advance, keeps: bool = True) -> list[TapedStep]:
        """Takes the steps, and returns their graphs if `keeps`.

        A step that is not kept is still taken in the same way, and so has the same bits.
        """
        tape, trained = [], self._places.tensors
        groups = {id(p): group for group in self.optimizer.param_groups for p in group["params"]}
        for parts, seed, ends_epoch in steps:
            are_new = ["momentum_buffer" not in self.optimizer.state.get(p, ()) for p in trained]
            self.step(parts, seed)
            if keeps:
                tape.append(self._last)
                for p, before, is_new in zip(trained, self._last.inputs, are_new, strict=False):
                    own, state = self.optimizer, self.optimizer.state.get(p, {})
                    self._last.updates.append(
                        None
                        if p.grad is None
                        else taken_update(
                            own, groups[id(p)], before.detach(), p.grad, state, is_new
                        )
                    )
            del self._last
            if ends_epoch:
                self.end_epoch()
            advance(1)
        return tape

    def backward(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        """Runs forward and backward, keeping the gradient's graph.

        It uses copies of the parameters, as the optimizer overwrites what the graph has saved.
        """
        trained, noting = self._places.tensors, NotingStatistics()
        copies = [p.detach().clone().requires_grad_() for p in trained]
        weights = self.weights_of(parts)
        assert weights is not None
        with self._places.holding(copies):
            with FirstOrderStops(), noting if self._has_statistics else contextlib.nullcontext():
                predictions, loss = self.forward(parts)
            if self._has_statistics or self.step_count.bit_count() <= 1:
                prepare_backward(loss)
            gradients: Parts
            with self.weighing(predictions, weights.requires_grad_()):
                gradients = torch.autograd.grad(loss, copies, create_graph=True, allow_unused=True)
        if self.recipe.clip:
            gradients = clipped(gradients, self.recipe.clip)
        for parameter, gradient in zip(trained, gradients, strict=True):
            # A copy, as some forms of an optimizer write to it.
            parameter.grad = None if gradient is None else gradient.detach().to_dense().clone()
        rows = torch.cat([part.rows for part in parts])
        self._last = TapedStep(rows, [*copies, weights], gradients, noting.noted, [])
        self.averaged.update(one.buffer for one in noting.noted)
        return predictions, self.weighted_value(loss, predictions, parts, weights)
