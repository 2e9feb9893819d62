"""Real SGD steps on one example, and what they do to the scalar f at others.

The change is a difference of nearly equal outputs, so all of it happens on a float64 copy.
"""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import predicted_labels
from gengap_fast.data.examples import Examples
from gengap_fast.gradients.engine.context import CallContext, Options, attempts_at, open_context
from gengap_fast.gradients.engine.live import LiveGradients, live_gradients
from gengap_fast.gradients.losses.objectives import Component, Of, Scalar
from gengap_fast.gradients.losses.per_example import Loss, example_losses
from gengap_fast.gradients.model.float64 import InFloat64, float64_copy
from gengap_fast.gradients.model.graph import prepare_backward
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.gradients.model.runner import ModelRunner, Prediction

# A step that moves f by less than this share of f is lost in rounding, so its limit for a small lr
# is used.
_NEGLIGIBLE = 1e-8

Result = TypeVar("Result")


def checked_rate(lr: Any) -> float:
    is_number = isinstance(lr, numbers.Real | Tensor) and not isinstance(lr, bool)
    if not is_number or not 0 < float(lr) < math.inf:
        raise Refusal(f"lr must be a finite number above 0, not {lr!r}.")
    return float(lr)


def run_on_float64_copy(
    model: nn.Module, options: Options, work: Callable[[CallContext], Result]
) -> tuple[Result, torch.dtype]:
    """As `run_call`, on a float64 copy of the model. Also returns the original's result dtype."""
    with attempts_at(model, options) as attempts:
        originals = choose_parameters(model, options.params)
        dtype = ModelRunner(model, options.forward, None).dtype
        options = options._replace(params=lambda name, _: name in originals)

        def attempt() -> Result:
            copy = float64_copy(model)
            with (
                open_context(copy, options, attempts, model) as context,
                InFloat64(originals),
            ):
                return work(context)

        try:
            return attempts.until_settled(attempt), dtype
        except RuntimeError as error:
            raise Refusal(
                f"Real steps run a float64 copy of the model, and that failed: {error}\n"
                "The limit of small steps, with no lr=, needs no copy."
            ) from error


def relative(changes: Tensor, own: Tensor, examples: Examples) -> Tensor:
    """|changes| over each row's own change, in place."""
    if (still := own == 0).any():
        raise Refusal(
            f"A step on {examples.name(int(still.nonzero()[0]))} does not move the model at that "
            "example, so its relative similarity is undefined. Leave it out, or use "
            "kernelized_similarity."
        )
    return changes.div_(own[:, None]).abs_()


class Effect(NamedTuple):
    """What one step changes f by, at each column and at its own example, over −lr · ∂L/∂f."""

    columns: Tensor
    own: Tensor


class Stepper:
    def __init__(self, live: LiveGradients, loss: Loss | None, rate: float, of: Of | None) -> None:
        self.scalar, self._live, self._runner = live.objective, live, live.context.runner
        self._parameters = list(live.context.parameters.values())
        self._loss, self._rate, self._of = loss, rate, of
        self._columns: list[Component] = []
        self._values: Tensor | None = None

    @classmethod
    def checked(
        cls,
        context: CallContext,
        columns: Examples,
        loss: Loss | None,
        rate: float,
        of: Of | None = None,
    ) -> Self:
        context.ranks.require_same("lr", rate)
        stepper = cls(live := live_gradients(context, columns, Scalar(None, loss)), loss, rate, of)
        # Each example keeps the class that it has now.
        for batch in live.verified(columns.batches(live.batch_size)):
            prediction = stepper._predict(batch)
            stepper._columns += live.objective.components(prediction, replace(batch, inputs=None))
        return stepper

    def step(self, example: Batch, column: int | None, *, undo: bool) -> Effect | None:
        """Takes an SGD step on `example`, and gives its effect, or None if too small to measure.

        `column` is the example's own position among the columns, if it is one of them.
        """
        prediction = self._predict(example)
        (scalar,) = self.scalar.components(prediction, example)
        value, loss = scalar(prediction, slice(None))[0], self._loss_of(prediction, example)
        source = prediction.probabilities.source if prediction.probabilities else prediction.output
        slope = _slope(loss, value, source, example)
        gradients, value = self._gradients(loss), value.detach()
        # ∇L is the slope times ∇f, so the step moves f by lr · ‖∇L‖² over the slope.
        norm = math.hypot(*map(float, torch._foreach_norm(gradients)))
        moved = self._rate * norm * (norm / abs(slope)) if slope else 0
        is_negligible = moved < _NEGLIGIBLE * max(1, abs(float(value)))
        if is_negligible and undo:
            return None
        before = self._column_values()
        with self._stepped(gradients, undo):
            if is_negligible:
                return None
            changes = before - self._column_values()
            if column is None:
                own = value - scalar(self._predict(example), slice(None))[0].detach()
            else:
                own = changes[column]
        if not (changes.isfinite().all() and own.isfinite()):
            raise Refusal(
                f"After a step of lr={self._rate} on {example.name(0)}, the model's output is not "
                "finite. Use a smaller lr."
            )
        return Effect(changes / (self._rate * slope), own / (self._rate * slope))

    def train(self, example: Batch) -> None:
        """Takes an SGD step on `example` without measuring its effect."""
        with self._stepped(self._gradients(self._loss_of(self._predict(example), example)), False):
            pass

    def _predict(self, batch: Batch) -> Prediction:
        return self._runner.predict(batch, self._loss is None and self._runner.takes_labels(batch))

    def _loss_of(self, prediction: Prediction, example: Batch) -> Tensor:
        default = "output" if prediction.output.numel() == 1 else "margin"
        if self._of not in (None, default):
            raise Refusal(
                f"A real step divides by ∂L/∂f, so it needs the default f, here of={default!r}, "
                f"and not of={self._of!r}. Leave out of=, or lr= for the limit of small steps."
            )
        if prediction.targets is None and default == "output":
            raise Refusal(
                f"A real step on a one-output model needs targets, and {example.source} has none. "
                "The limit of small steps, with no lr=, does not."
            )
        if prediction.targets is None:
            prediction = prediction._replace(targets=predicted_labels(prediction.logits))
        loss = example_losses(self._loss, prediction, example)[0]
        if not loss.isfinite():
            raise Refusal(
                f"The loss is not finite for {example.name(0)}. Check that example, or use a "
                "smaller lr."
            )
        prepare_backward(loss)
        return loss

    def _gradients(self, scalar: Tensor) -> list[Tensor]:
        parts = torch.autograd.grad(
            scalar, self._parameters, retain_graph=True, materialize_grads=True
        )
        return [part.to_dense() for part in parts]

    def _column_values(self) -> Tensor:
        if self._values is None:
            # Gradients stay on, for a model that takes them in its forward pass.
            batches, predict = (
                self._live.examples.batches(self._live.batch_size),
                self._runner.predict,
            )
            pairs = zip(self._columns, batches, strict=True)
            self._values = torch.cat([f(predict(b), slice(None)).detach() for f, b in pairs])
        return self._values

    @contextlib.contextmanager
    def _stepped(self, gradients: list[Tensor], undo: bool) -> Iterator[None]:
        weights, values = [parameter.data for parameter in self._parameters], self._values
        stepped = torch._foreach_add(weights, gradients, alpha=-self._rate)
        for parameter, weight in zip(self._parameters, stepped, strict=True):
            parameter.data = weight
        self._values = None
        yield
        if undo:
            for parameter, weight in zip(self._parameters, weights, strict=True):
                parameter.data = weight
            self._values = values


def _slope(loss: Tensor, value: Tensor, output: Tensor, example: Batch) -> float:
    """∂L/∂f, which exists only if the loss depends on the output through f alone."""
    of_loss, of_value = (
        torch.autograd.grad(scalar, output, retain_graph=True, materialize_grads=True)[0].flatten()
        for scalar in (loss, value)
    )
    # A probability that has rounded to 1 has no gradient.
    slope = of_loss.dot(of_value) / of_value.dot(of_value) if of_value.any() else 0.0
    if (of_loss - slope * of_value).norm() > 1e-6 * of_loss.norm() + 1e-14:
        raise Refusal(
            f"The loss of {example.name(0)} is not a function of its margin, as with label "
            "smoothing or several labels, so a real step has no ∂L/∂f. Use plain cross-entropy, "
            "or leave out lr= for the limit of small steps."
        )
    return float(slope)
