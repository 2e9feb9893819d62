"""Pairs each forward pass of training with its batch, and notes what it shows of the examples."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch, Positions
from gengap_fast.data.classes import is_labels
from gengap_fast.data.trees import map_tensors, normalized, tensors_in
from gengap_fast.ecosystems.transformers import LABEL_KEYS
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.runner import Forward, field_of
from gengap_fast.training.examples import Note
from gengap_fast.training.faults import Faults
from gengap_fast.training.tracking.feed import Feed, Served
from gengap_fast.training.tracking.passes import Pass, Passes
from gengap_fast.training.tracking.readings import (
    Returned,
    Unread,
    follows_labels,
    is_like_default,
    read,
    read_together,
    unread,
)

_CHANGED = (
    "the loop changes the inputs, and its gradient is not that of each example's own label, as "
    "under mixup or several views. If it only augments, pass the loss= that it trains on. If it "
    "changes them in a fixed way, pass that as forward="
)
OTHER_LOSS = (
    "the loop does not train on the cross-entropy of the model's output and the loader's labels. "
    "Pass its loss=, or as forward= what it does to the output"
)
_VIEWS = "the model runs on several views of one batch"
_UNSEEN = (
    "a step had no forward pass of the model on a batch of the tracked loader. Call the model "
    "itself and not its forward method. Track the loader after accelerate or Fabric has prepared "
    "it, and before a compiled model first runs"
)


# How many values of each row are compared, to tell whether the loop has changed an input.
_COMPARED = 256
# How many batches a gradient is tried against.
_TRIED = 6
# The most outputs that are copied, to check the loss of a batch whose inputs are known.
_MOST_TRIED = 1 << 25
# A first batch or two may look unmixed by chance, so this many steps can be taken back. They are
# read one by one. Later ones are read as many at a time, which also spares a GPU its waits.
TRIAL_STEPS = 16


@dataclass(eq=False)
class _Entry:
    """A forward pass, which is one of training once a backward pass reaches it."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    served: Served | None = None
    values: Tensor | Unread | None = None
    fault: str | None = None
    is_trained: bool = False
    is_as_given: bool = False  # whether all its inputs are a batch's own

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in tensors_in((self.args, self.kwargs)) if tensor.ndim]


class Tracker:
    def __init__(
        self,
        model: nn.Module,
        feed: Feed,
        loss: Loss | None,
        forward: Forward | None,
        faults: Faults,
    ) -> None:
        self.feed, self.loss, self.forward, self._faults = feed, loss, forward, faults
        self.passes = Passes(model, self._see)
        self.has_seen_changes = False  # whether the loop alters the inputs that it is given
        self._trained: list[_Entry] = []
        self._backlog: list[tuple[int, Positions, Tensor | Unread]] = []
        self._trusts_gradients, self._has_seen_pass, self.steps = True, False, 0
        self.unreadable: str | None = None
        feed.before_batch = self.passes.flush

    def close(self) -> None:
        self.forget()
        self.passes.close()
        self.feed.close()

    def forget(self) -> None:
        self.passes.flush()
        self._trained, self._backlog, self.steps = [], [], 0

    @property
    def has_met_mixing(self) -> bool:
        return bool(self.unreadable) or not (self._trusts_gradients and self.feed.is_in_order)

    def notes(self, step: int | None = None) -> list[Note]:
        """What the steps that are not handed over have shown, and the one under way, if given."""
        found = self._backlog + ([] if step is None else self._of_step(step))
        if not found:
            return []
        steps, rows, parts = zip(*found, strict=True)
        with self._guarded(entry := _Entry((), {})):
            values = np.concatenate([part.cpu().numpy() for part in read_together(parts)])
        if entry.fault:
            self._say(entry.fault)
            return []
        own, columns = values[:, 4] > 0, (np.repeat(steps, [*map(len, rows)]), np.concatenate(rows))
        return [Note(columns[0][own], columns[1][own], values[own, :4])]

    def hand_over(self, *, at_once: bool) -> list[Note]:
        if not at_once and self.steps > TRIAL_STEPS and self.steps % TRIAL_STEPS:
            return []
        notes, self._backlog = self.notes(), []
        return notes

    def batches(self) -> list[Batch]:
        """The batches since the last step, as `forward` or else the network takes them."""
        found = []
        for served, _, entry in self._settled():
            batch = served.read()
            if self.forward is None and not entry.kwargs:
                batch = replace(batch, inputs=normalized(entry.args), label_key=None)
            elif self.forward is None and not entry.args:
                left_out = (*LABEL_KEYS, "num_items_in_batch")
                inputs = {k: v for k, v in entry.kwargs.items() if k not in left_out}
                batch = replace(batch, inputs=normalized(inputs))
            elif not served.is_unwritten or (self.forward is None and self.has_seen_changes):
                continue
            found.append(batch)
        return found

    def end_step(self, step: int) -> int:
        """Returns how many examples the step had."""
        self._backlog += (found := self._of_step(step))
        self._has_seen_pass |= bool(self._trained)
        if not self._has_seen_pass:
            self._say(_UNSEEN)
        self._trained, self.steps = [], self.steps + 1
        return sum(len(rows) for _, rows, _ in found)

    def _of_step(self, step: int) -> list[tuple[int, Positions, Tensor | Unread]]:
        return [(step, served.rows, values) for served, values, _ in self._settled()]

    def _settled(self) -> Iterator[tuple[Served, Tensor | Unread, _Entry]]:
        """Each batch counts once, also under SAM or a line search."""
        self.passes.flush()
        by_batch: dict[Served | None, list[_Entry]] = {}
        for entry in self._trained:
            by_batch.setdefault(entry.served, []).append(entry)
        for served, (first, *others) in by_batch.items():
            if served is None or first.values is None:
                for fault in filter(None, (entry.fault for entry in (first, *others))):
                    self._say(fault)
            elif not all(_are_among(other.inputs, first.inputs) for other in others):
                self._say(_VIEWS)
            else:
                yield served, first.values, first

    def _say(self, reason: str) -> None:
        text = f"The monitor records no examples for some batches: {reason.rstrip('.')}."
        self._faults.warn_once(text, "tracking")

    @contextlib.contextmanager
    def _guarded(self, entry: _Entry) -> Iterator[None]:
        """Nothing that happens here may stop the training, or see its autocast."""
        try:
            with self.passes.paused(), torch._C._DisableAutocast():
                yield
        except Refusal as error:
            entry.fault = str(error)
        except Exception as error:
            entry.fault = f"reading them failed with {type(error).__name__}: {error}"
            entry.fault += ". If the loop reshapes the output, pass that as forward="

    def _see(self, call: Pass) -> None:
        ends = [tensor for tensor in _tensors_of(call.result) if tensor.requires_grad]
        if not (ends and torch.is_grad_enabled()) and not call.is_over:
            if not call.module.training:
                self.feed.forget_old()
            return
        entry = _Entry(call.args, call.kwargs)
        with self._guarded(entry):
            self._pair(call, entry)
        if call.is_over:
            return self._mark_trained(entry)
        for end in ends:
            end.register_hook(lambda _: self._mark_trained(entry))

    def _mark_trained(self, entry: _Entry) -> None:
        if not entry.is_trained:
            entry.is_trained = True
            self._trained.append(entry)
            self.has_seen_changes |= not entry.is_as_given
            if entry.served:
                self.feed.take(entry.served)

    def _pair(self, call: Pass, entry: _Entry) -> None:
        """Finds the batch by the inputs, or else leaves that to the gradient."""
        result, inputs, candidates = call.result, entry.inputs, self.feed.candidates()
        for served in candidates:
            given = served.tensors
            if self.forward is not None:
                batch = served.read()
                on_device = map_tensors(lambda t: t.to(inputs[0].device, copy=True), batch.inputs)
                result, given = self.passes.replay(call, self.forward, on_device)
            if inputs and served.is_unwritten and _are_of(inputs, given):
                shapes = {tensor.shape for tensor in given}
                entry.is_as_given = _are_among(inputs, given) and all(
                    x.shape in shapes for x in inputs
                )
                entry.served, batch = served, served.read()
                returned = Returned.of(result, len(batch), call.kwargs)
                entry.values = self._read(returned, batch)
                is_default = self.loss is None and returned.own_loss is None
                is_tried = self.steps < TRIAL_STEPS and returned.output.numel() <= _MOST_TRIED
                if is_default and is_tried and not call.is_over:
                    _on_gradient(returned, functools.partial(self._try_loss, entry, batch))
                return
        if not candidates:
            raise Refusal(_UNSEEN)
        entry.fault = _CHANGED
        output = result if isinstance(result, Tensor) else field_of(result, "logits")
        sizes = [len(served.read()) for served in candidates]
        count = len(output) if isinstance(output, Tensor) and output.ndim else None
        returned = Returned.of(result, count if count in sizes else sizes[-1], call.kwargs)
        if self._trusts_gradients and not call.is_over:
            fitting = [s for s, size in zip(candidates, sizes, strict=True) if size == count]
            _on_gradient(returned, functools.partial(self._confirm, entry, fitting[:_TRIED]))

    def _read(self, returned: Returned, batch: Batch) -> Tensor | Unread:
        if self.unreadable:
            raise Refusal(self.unreadable)
        if self.steps >= TRIAL_STEPS:
            return unread(returned, batch, self.loss) or read(returned, batch, self.loss)
        try:
            return read(returned, batch, self.loss)
        except Refusal as error:
            # If the loop renumbers the labels, a batch that can be read is read wrongly.
            self.unreadable = str(error)
            raise

    def _try_loss(self, entry: _Entry, batch: Batch, returned: Returned, gradient: Tensor) -> None:
        with self._guarded(entry):
            if gradient.isfinite().all() and not is_like_default(returned, gradient, batch):
                entry.values, self.unreadable = None, OTHER_LOSS
                raise Refusal(OTHER_LOSS)

    def _confirm(
        self, entry: _Entry, candidates: list[Served], returned: Returned, gradient: Tensor
    ) -> None:
        with self._guarded(entry):
            if not gradient.isfinite().all():
                entry.fault = None  # A GradScaler skips this step.
                return
            fitting = [
                s for s in candidates if follows_labels(returned, gradient, s.read(), self.loss)
            ]
            # Under mixup, a later batch may be mixed too little to tell.
            self._trusts_gradients &= bool(fitting)
            fitting = [s for s in fitting if s in self.feed.waiting] or fitting
            if len(fitting) == 1:
                entry.served = fitting[0]
                entry.values = self._read(returned, entry.served.read())
                self.feed.take(entry.served)


def _on_gradient(returned: Returned, take: Callable[[Returned, Tensor], None]) -> None:
    """Hands `take` the first gradient that comes back to the output."""
    if not returned.output.requires_grad:
        return
    # The loop may write to the output, and a hook must not hold its own tensor.
    kept = [returned._replace(output=returned.output.detach().clone())]

    def hook(gradient: Tensor | None) -> None:
        if kept and gradient is not None:
            take(kept.pop(), gradient)

    returned.output.register_hook(hook)


def _tensors_of(result: Any) -> list[Tensor]:
    """A transformer's cache is left unread."""
    named = [x for name in ("loss", "logits") if isinstance(x := field_of(result, name), Tensor)]
    return named or tensors_in(result)


def _are_of(inputs: list[Tensor], given: list[Tensor]) -> bool:
    """Beside a batch's tokens, the loop may make masks and positions, but no order of the rows."""
    extras = [x for x in inputs if not _are_among([x], given)]
    has_tokens = any(is_labels(x) and x.ndim == 2 and _are_among([x], given[:1]) for x in inputs)
    return not extras or (has_tokens and all(x.shape != given[0].shape[:1] for x in extras))


def _are_among(tensors: list[Tensor], others: list[Tensor]) -> bool:
    return all(any(_is_same(tensor, other) for other in others) for tensor in tensors)


def _is_same(tensor: Tensor, source: Tensor) -> bool:
    """Whether `tensor` is `source`, with any device, dtype and shape of a row."""
    if tensor.numel() != source.numel() or tensor.shape[:1] != source.shape[:1]:
        return False
    if not tensor.numel() or (tensor.data_ptr(), tensor.stride()) == (
        source.data_ptr(),
        source.stride(),
    ):
        return True
    # An odd step does not keep to one column of an image.
    step = tensor.numel() // len(tensor) // _COMPARED | 1
    own, other = (x.detach().reshape(len(x), -1)[:, ::step] for x in (tensor, source))
    return torch.equal(own, other.to(own))
