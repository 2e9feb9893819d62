"""The scalar of each example that is differentiated."""

import functools
import numbers
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import row_peaks
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import classified, is_labels, predicted_labels
from gengap_fast.gradients.losses.per_example import (
    Loss,
    as_read_by,
    example_losses,
    for_each_example,
    is_default_form,
    is_default_loss,
)
from gengap_fast.gradients.model.float64 import InFloat64
from gengap_fast.gradients.model.probabilities import require_logits
from gengap_fast.gradients.model.runner import ModelRunner, Prediction

Of = str | int | Loss
Rows = slice | list[int]
# A function that gives one scalar for each example, from the prediction for some rows of a batch
# and those rows.
Component = Callable[[Prediction, Rows], Tensor]

_NAMES = ("loss", "output", "logit", "margin")


class Objective(Protocol):
    key: Hashable  # equal for those that one plan serves
    offers_labels: bool  # whether a model that takes a mapping's `labels` is given them
    uses_own_loss: bool  # whether the loss that it then computes is differentiated
    users_function: tuple[Loss, str] | None  # that it differentiates, and the argument that gave it
    example_bytes: int  # what its components take beside the model's passes, once it has made some

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        """The scalars to differentiate, each in a backward pass of its own."""


def predicted_for(runner: ModelRunner, objective: Objective, batch: Batch) -> Prediction:
    """A plain forward pass, which records nothing."""
    return runner.predict(batch, objective.offers_labels and runner.takes_labels(batch))


def scalars_of(objective: Objective, prediction: Prediction, batch: Batch) -> Tensor:
    """Each example's value of the objective's first component."""
    return next(iter(objective.components(prediction, batch)))(prediction, slice(None))


class Scalar:
    """The objective that `of` names. None means a model's only output, or else the margin."""

    def __init__(self, of: Of | None, loss: Loss | None) -> None:
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise Refusal(
                f"loss must be a function (output, target) -> loss, or an instance such as "
                f"torch.nn.MSELoss(), not {loss!r}."
            )
        is_index = isinstance(of, numbers.Integral) and not isinstance(of, bool)
        if not (of is None or callable(of) or is_index or (isinstance(of, str) and of in _NAMES)):
            raise Refusal(
                f"of is {of!r}. Use one of {', '.join(map(repr, _NAMES))}, the index of an "
                "output, or a function (output, target) -> [n]. Only gradient_gram and "
                "kernelized_similarity also take 'trace' and 'all'."
            )
        self._of, self._loss, self.example_bytes = of, loss, 0
        self.key: Hashable = type(self).__name__, id(of) if callable(of) else of, id(loss)
        self.users_function: tuple[Loss, str] | None = None
        if callable(of):
            self.users_function = of, "of"
        elif of == "loss" and loss is not None:
            self.users_function = loss, "loss"
        self.uses_own_loss = of == "loss" and loss is None
        self.offers_labels = self.uses_own_loss or of in (None, "logit", "margin")

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        if prediction.own_loss and prediction.own_loss.is_output and self._of != "loss":
            raise Refusal(
                "The model returned a loss, but no .logits. Use of='loss', or pass "
                "forward=lambda model, inputs: ... to pick the output."
            )
        of = self._default(prediction) if self._of is None else self._of
        predicted = None
        if prediction.targets is None and of in ("logit", "margin"):
            # Fixed here, so that a near tie falls the same way when an example runs alone.
            predicted = predicted_labels(as_read_by(self._loss, prediction).logits)
        elif prediction.own_loss is not None and of in ("logit", "margin"):
            _require_labels_as_they_stand(prediction, batch)
        return [functools.partial(self._values, of, batch, predicted)]

    @staticmethod
    def _default(prediction: Prediction) -> str:
        output, targets, *_ = prediction
        if output.numel() == len(output):
            return "output"
        if targets is None or is_labels(targets):
            return "margin"
        raise Refusal(
            f"The model has {output[0].numel()} outputs and the targets are not class labels, so "
            "name the scalar: of=<the index of an output>, of='loss', or a function."
        )

    def _values(
        self, of: Of, batch: Batch, predicted: Tensor | None, prediction: Prediction, rows: Rows
    ) -> Tensor:
        output, targets, *_ = prediction
        batch = batch.take(rows)
        if callable(of):
            return for_each_example(prediction.as_called(of), "of", output, targets, batch)
        if of == "loss":
            return example_losses(self._loss, prediction, batch)
        if of in ("logit", "margin"):
            read = as_read_by(self._loss, prediction)
            logits, labels = read.logits, read.targets if predicted is None else predicted[rows]
            if not is_labels(labels):
                raise Refusal(f"of={of!r} needs integer labels, or no targets at all.")
            require_logits(read.probabilities)
            classes = classified(logits, labels, batch, prediction.class_axis, needs_labels=False)
            return classes.mean(classes.margins() if of == "margin" else classes.label_logits())
        outputs = output.reshape(len(output), -1)
        count = outputs.shape[1]
        if isinstance(of, str):
            if count > 1:
                raise Refusal(
                    f"of='output' needs a model with one output, and this one has {count}. "
                    "Use 'margin', 'logit', or the index of an output."
                )
            return outputs[:, 0]
        if not -count <= of < count:
            raise Refusal(f"of={of} is out of range: the model has {count} outputs.")
        return outputs[:, of]


class LossDirection(Scalar):
    """Each example's loss times a positive number, so that a confident one's does not underflow."""

    def __init__(self, loss: Loss | None) -> None:
        super().__init__("loss", loss)
        # For the last batch, in float64: the factor that turns each gradient into the loss's.
        self.factors: Tensor

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        losses = functools.partial(self._wide_losses, batch)
        is_default = prediction.own_loss is None and is_default_form(self._loss, prediction)
        values = losses(prediction, slice(None))
        output = prediction.logits if is_default else prediction.output
        self.factors = torch.ones_like(values, dtype=torch.float64)
        if is_default and prediction.targets.numel() == len(output):
            margins = functools.partial(self._values, "margin", batch, None)
            self.factors = torch.sigmoid(-margins(prediction, slice(None)).detach().double())
            return [lambda prediction, rows: -margins(prediction, rows)]
        if not (values.requires_grad and output.requires_grad):
            return [losses]
        (slopes,) = torch.autograd.grad(
            values.sum(), output, retain_graph=True, materialize_grads=True
        )
        # Smooth in the slopes, as the norms may come from a pass with other rounding.
        peaks = row_peaks(slopes)
        scales = peaks.clamp_min(1e-30).reciprocal().masked_fill(peaks == 0, 1)
        self.factors = 1 / scales.double()
        return [lambda prediction, rows: losses(prediction, rows) * scales[rows]]

    def _wide_losses(self, batch: Batch, prediction: Prediction, rows: Rows) -> Tensor:
        """Example losses, with a user's loss in float64: float32 cancels when confident."""
        if self._loss is None:
            return self._values("loss", batch, None, prediction, rows)
        with InFloat64():
            wide = prediction._replace(output=prediction.output.double())
            return self._values("loss", batch, None, wide, rows)


class Outputs:
    """An objective with one component for each chosen output of the model."""

    offers_labels = uses_own_loss = False
    users_function: tuple[Loss, str] | None = None
    example_bytes = 0

    def __init__(self, chosen: range, count: int) -> None:
        self._chosen, self._count = chosen, count
        self.key: Hashable = Outputs

    def components(self, prediction: Prediction, batch: Batch) -> Iterable[Component]:
        if (count := prediction.output[0].numel()) != self._count:
            raise Refusal(
                f"The model has {count} outputs for {batch.name(0)}, and {self._count} for the "
                "first example. 'trace' and 'all' need the same number for all."
            )
        return [
            component
            for index in self._chosen
            for component in Scalar(index, None).components(prediction, batch)
        ]


def _require_labels_as_they_stand(prediction: Prediction, batch: Batch) -> None:
    targets = prediction.targets
    if is_labels(targets) and targets[0].numel() > 1 and not is_default_loss(prediction, batch):
        raise Refusal(
            "The model's own loss does not pair each label with the logits at its position, as "
            "in a causal language model, so the margin is ambiguous. Use of='loss', or shift the "
            "labels yourself and pass (inputs, labels) as a pair."
        )
