"""A user's loss, or a model's own, made ready to be tried on a batch by `coupling.py`."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, joined
from gengap_fast.data.classes import is_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import leaves
from gengap_fast.gradients.capture.rules import RULES
from gengap_fast.gradients.losses.per_example import Loss, for_each_example
from gengap_fast.gradients.model.runner import ModelRunner
from gengap_fast.gradients.model.standard_losses import StandardLosses

_MOST_CLASSES, _READ_TOGETHER = 32, 16


class LossTrial(Protocol):
    """A loss on some rows of a batch. It raises where it cannot run on them."""

    name: str
    batch: Batch

    def value(self, rows: list[int]) -> Tensor: ...

    def slopes(self, changed: Tensor) -> Tensor:
        """The batch loss's gradient by example, after perturbing the examples in `changed`."""

    def slopes_alone(self) -> Tensor: ...

    def counts(self, slopes: Tensor) -> Iterator[Tensor]:
        """Yields label counts that each example's loss may have divided by, if any are known."""


def varied_batch(examples: Examples, most: int) -> Batch:
    """A trial batch of many classes, with each example twice if room, for same-class pairs."""
    pool = np.linspace(0, len(examples) - 1, min(len(examples), max(2, most))).astype(np.int64)
    if is_labels(known := examples.labels()):
        pool = np.union1d(pool, np.unique(known.numpy(), return_index=True)[1][:_MOST_CLASSES])
    segment = joined(list(examples.select(pool).batches(_READ_TOGETHER)))
    count, labels = len(segment), _class_labels(segment)
    rows = torch.linspace(0, count - 1, min(count, _MOST_CLASSES), device="cpu").long().tolist()
    if labels is not None:
        _, classes = labels.cpu().unique(return_inverse=True)
        firsts = [int((classes == c).byte().argmax()) for c in classes.unique()[:_MOST_CLASSES]]
        rows = firsts + rows
    rows = list(dict.fromkeys(rows))[: max(2, most // 2)]
    return segment.take((rows * 2)[: max(2, most)])


class UsersLoss:
    """A `LossTrial` of a user's function, on sample `outputs` varied to fill the batch."""

    def __init__(
        self, function: Loss, argument: str, runner: ModelRunner, outputs: Tensor, batch: Batch
    ) -> None:
        self.name, self.batch = f"{argument}=", batch
        self._function, self._argument, self._runner = function, argument, runner
        outputs = outputs.detach()[torch.arange(len(batch), device="cpu") % len(outputs)]
        self._outputs = _changed(outputs, torch.ones(len(batch), dtype=torch.bool), seed=1)

    def value(self, rows: list[int]) -> Tensor:
        run = self._alone if len(rows) == 1 else self._together
        values = run(self._outputs[rows], self.batch.take(rows))
        return values.detach().sum()

    def slopes(self, changed: Tensor) -> Tensor:
        point = _changed(self._outputs, changed).requires_grad_()
        return _gradient(self._together(point.clone(), self.batch), point)

    def slopes_alone(self) -> Tensor:
        point = self._outputs.clone().requires_grad_()
        return _gradient(self._alone(point.clone(), self.batch), point)

    def counts(self, slopes: Tensor) -> Iterator[Tensor]:
        return _counts([slopes != 0], _tensors(self.batch), len(slopes))

    def _together(self, outputs: Tensor, batch: Batch) -> Tensor:
        with StandardLosses():
            return self._function(outputs, self._runner.targets(batch, outputs))

    def _alone(self, outputs: Tensor, batch: Batch) -> Tensor:
        targets = self._runner.targets(batch, outputs)
        return for_each_example(self._function, self._argument, outputs, targets, batch)


class ModelsOwnLoss:
    """A `LossTrial` of the model's own loss, which perturbs the first layer's output.

    The model's final outputs cannot be set from outside.
    """

    name = "The model's own loss"

    def __init__(self, runner: ModelRunner, batch: Batch) -> None:
        self._runner, self.batch = runner, batch

    def value(self, rows: list[int]) -> Tensor:
        return self._loss(self.batch.take(rows)).detach().sum()

    def slopes(self, changed: Tensor) -> Tensor:
        return self._slopes(self.batch, changed)

    def slopes_alone(self) -> Tensor:
        unchanged, rows = torch.zeros(1, dtype=torch.bool), range(len(self.batch))
        return torch.cat([self._slopes(self.batch.take([row]), unchanged) for row in rows])

    def counts(self, slopes: Tensor) -> Iterator[Tensor]:
        targets = _tensors(self.batch)
        if _class_labels(self.batch) is not None:
            return _counts([], [], len(slopes))
        if not targets or not all(map(is_labels, targets)):
            return iter(())
        output, _, own, *_ = self._runner.predict(self.batch, True)
        if own is None or own.is_output or not output.requires_grad:
            return iter(())
        inputs = [x for x in leaves(self.batch.inputs) if isinstance(x, Tensor) and x.ndim > 1]
        # The loss may shift its labels, and skip one that is negative or that pads an example.
        tables = [x.flatten(1) for x in (*targets, *inputs) if x.ndim > 1]
        tables += [table[:, 1:] for table in tables if table.shape[1] > 1]
        labels = [table for table in tables if is_labels(table)]
        masks = [table != edge for table in labels for edge in table[:, [0, -1]].unique()]
        if not (is_read := _gradient(own.value, output) != 0).any():
            return iter(())  # The output is a wider copy of what the loss read.
        return _counts([is_read, *masks], tables, len(slopes))

    def _loss(self, batch: Batch) -> Tensor:
        own = self._runner.predict(batch, True).own_loss
        assert own is not None
        return own.value

    def _slopes(self, batch: Batch, changed: Tensor) -> Tensor:
        with _FirstLayer(changed) as first:
            loss = self._loss(batch)
        if first.offset is None:
            raise Refusal("No layer has the examples on its first axis.")
        return _gradient(loss, first.offset)


class _FirstLayer(TorchFunctionMode):
    """Changes some examples' rows of the first layer's output, and adds a zero to differentiate."""

    def __init__(self, changed: Tensor) -> None:
        super().__init__()
        self._changed = changed
        self.offset: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if self.offset is not None or func not in RULES or not output.requires_grad:
            return output
        # The rows of anything else may not be the examples'.
        is_layer = any(isinstance(value, nn.Parameter) for value in args[1:])
        if not is_layer or output.shape[:1] != self._changed.shape:
            return output
        self.offset = torch.zeros_like(output, requires_grad=True)
        return _changed(output, self._changed) + self.offset


def _counts(masks: list[Tensor], tensors: list[Tensor], examples: int) -> Iterator[Tensor]:
    """What a mean may divide by: examples, or the entries that count in a mask or a tensor."""
    yield torch.ones(examples)
    reals = (x.real.cpu().double() for x in tensors)
    for mask in (*masks, *(found for x in reals for found in (x > 0, x >= 0, x != 255))):
        count = mask.reshape(examples, -1).sum(1)
        yield from (count, count + 1) if mask[0].numel() > 1 else ()


def _gradient(loss: Tensor, point: Tensor) -> Tensor:
    found: Tensor = torch.autograd.grad(
        loss.sum(), point, retain_graph=True, materialize_grads=True
    )[0]
    return found


def _tensors(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in leaves(batch.targets) if isinstance(leaf, Tensor) and leaf.ndim]


def _class_labels(batch: Batch) -> Tensor | None:
    """One class label for each example, found among the targets, or None."""
    soft = batch.targets
    is_matrix = isinstance(soft, Tensor) and soft.ndim == 2 and soft.is_floating_point()
    if is_matrix and soft.shape[1] > 1 and ((soft.sum(1) - 1).abs() < 1e-3).all():
        labels: Tensor = soft.argmax(1)
        return labels
    if any(tensor.numel() != len(batch) for tensor in _tensors(batch)):
        return None
    return next((tensor.flatten() for tensor in _tensors(batch) if is_labels(tensor)), None)


def _changed(values: Tensor, rows: Tensor, seed: int = 2) -> Tensor:
    """Averages the masked `rows` with noise in (0, 1), so probabilities stay in range."""
    noise = torch.rand(
        values.shape, generator=torch.Generator().manual_seed(seed), device="cpu"
    ).to(values)
    rows = rows.to(values.device).view(-1, *[1] * (values.ndim - 1))
    return torch.where(rows, (values + noise) / 2, values)
