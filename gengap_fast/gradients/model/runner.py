"""Calls the model on a batch."""

import contextlib
import functools
import inspect
import itertools
import math
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import sent
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import class_axes, is_labels
from gengap_fast.data.trees import bundle_in, leaves, map_leaves, map_tensors, tensors_in, unpacked
from gengap_fast.ecosystems.transformers import feed_decoder, is_model, seq2seq_models
from gengap_fast.ecosystems.wrappers import unwrapped_model
from gengap_fast.gradients.model.caches import Caches
from gengap_fast.gradients.model.failures import explain
from gengap_fast.gradients.model.graph import follows_by_shape
from gengap_fast.gradients.model.lengths import without_padding
from gengap_fast.gradients.model.probabilities import LogitKeeper, Probabilities, kind_in_graph
from gengap_fast.gradients.model.protection import WriteGuard
from gengap_fast.gradients.model.squeezing import SqueezeGuard
from gengap_fast.gradients.model.standard_losses import OwnLoss, StandardLosses
from gengap_fast.gradients.model.state import evaluating

Forward = Callable[[Any, Any], Any]
Result = TypeVar("Result")

# What a model or a loss raises for a batch whose size or dtype it cannot take.
USER_CODE_ERRORS = (ValueError, RuntimeError, IndexError, AssertionError)
_NO_LABELS = "unexpected keyword argument 'labels'"


class Prediction(NamedTuple):
    output: Tensor  # with the examples on axis 0, in the working dtype or a wider one
    targets: Any  # on the output's device
    own_loss: OwnLoss | None  # what the model made of its `labels`
    class_axis: int | None = None  # if more than this batch's shapes tell it
    probabilities: Probabilities | None = None  # if a sigmoid or a softmax made the output
    # Empty, unless the targets had no axis of examples and were given one. Then it is (True,
    # whether the output was given one too).
    added_axes: tuple[bool, ...] = ()

    @property
    def logits(self) -> Tensor:
        """What classes, margins and the default loss are read from."""
        return self.output if self.probabilities is None else self.probabilities.logits

    def as_called(self, function: Callable[[Any, Any], Tensor]) -> Callable[[Any, Any], Tensor]:
        """Wraps a user's `function(output, targets)` so that it does not see `added_axes`."""
        if not self.added_axes:
            return function
        return lambda output, targets: function(
            output[0] if self.added_axes[1] else output, map_tensors(lambda t: t[0], targets)
        )

    def with_output(self, output: Tensor) -> "Prediction":
        known = self.probabilities
        probabilities = known and Probabilities.from_values(known.kind, output)
        return self._replace(output=output, probabilities=probabilities)


class Called(NamedTuple):
    result: Any
    own_loss: OwnLoss | None
    keeper: LogitKeeper | None


class ModelRunner:
    def __init__(self, model: nn.Module, forward: Forward | None, guard: WriteGuard | None) -> None:
        """With no `guard`, the model is a copy in training, and its own loss is left as it is."""
        if forward is not None and not callable(forward):
            raise Refusal("forward must be a function (model, inputs) -> output.")
        first = next(p for p in model.parameters() if p.is_floating_point())
        self.device, self.model_dtype = first.device, first.dtype
        self.dtype = torch.float64 if first.dtype == torch.float64 else torch.float32
        self.refuses_labels = self.needs_whole_graph = False
        self.forward = forward
        self._guard, self.caches = guard, Caches()
        self.class_axis: int | None = None
        self.length_axis = 0  # of the output, if it ends with the batch's longest example
        self.has_seen_output = False
        self._last_step: str | None = None  # which made the output probabilities
        self._squeezes: SqueezeGuard | None = None
        self._unrounded: dict[Hashable, list[int]] = {}
        # DDP's own forward would make its reducer wait for a backward pass that never comes.
        self.model = unwrapped_model(model)
        self._seq2seq = seq2seq_models(self.model)

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.model.forward)

    def takes_labels(self, batch: Batch) -> bool:
        """Whether the model can be given the batch's `labels`, to compute a loss of its own."""
        if batch.targets is None:
            # Labels may be among the inputs under other names, such as a span's start and end.
            inputs = bundle.value if (bundle := bundle_in(batch.inputs)) else batch.inputs
            return isinstance(inputs, dict) and self.forward is None
        if self.refuses_labels or not batch.label_key:
            return False
        arguments = self.signature.parameters
        if self.forward is None:
            is_named = "labels" in arguments or batch.label_key in arguments
            return is_named or any(a.kind is a.VAR_KEYWORD for a in arguments.values())
        if "labels" in arguments and math.prod(np.shape(batch.targets)[1:]) > 1:
            raise Refusal(
                "With forward=, the model's own loss is out of reach, and it may shift its labels. "
                "Pass loss=, or pass (inputs, labels) as a pair to use the labels as they stand."
            )
        return False

    def inputs(self, batch: Batch, with_labels: bool, is_channels_last: bool = False) -> Any:
        """The model's inputs on its device. They are copies, as the model may write to them."""
        inputs = self._arguments(batch, with_labels)
        wide = tuple(
            (place, leaf.dtype)
            for place, leaf in enumerate(tensors_in(inputs))
            if _would_round(leaf, self.model_dtype)
        )
        if wide and wide not in self._unrounded:
            self._unrounded[wide] = self._taken_as_they_are(batch, with_labels, dict(wide))
        inputs = _moved_to(inputs, self.device, self.model_dtype, self._unrounded.get(wide, ()))
        return inputs.to(memory_format=torch.channels_last) if is_channels_last else inputs

    def targets(self, batch: Batch, output: Tensor) -> Any:
        """The targets on the output's device. Floats widen to its dtype, and never round."""
        targets = map_leaves(unpacked, batch.targets)
        wide = [k for k, leaf in enumerate(tensors_in(targets)) if _would_round(leaf, output.dtype)]
        targets = _moved_to(targets, output.device, output.dtype, wide)
        if 0 < self.length_axis < output.ndim:
            length = output.shape[self.length_axis]
            targets = map_tensors(lambda t: without_padding(t, batch, length), targets)
        return map_tensors(lambda t: t[None], targets) if bundle_in(batch.targets) else targets

    def call(self, inputs: Any, with_labels: bool, batch: Batch) -> Called:
        """Runs the model, and returns its result with any loss that it computed."""
        self.caches.clear()
        losses = StandardLosses(by_count=self._guard is not None)
        keeper = LogitKeeper() if self._last_step or not self.has_seen_output else None
        modes = (keeper, with_labels and losses, len(batch) == 1 and self._squeezes, self._guard)
        with contextlib.ExitStack() as stack:
            for mode in modes:
                if isinstance(mode, TorchFunctionMode):
                    stack.enter_context(mode)
            if self._seq2seq:
                self._feed_decoders(stack, batch)
            try:
                result = self._run(inputs)
            except (*USER_CODE_ERRORS, TypeError, AttributeError, KeyError) as error:
                # A wrapper's **kwargs may promise more than the model inside it takes.
                self.refuses_labels |= with_labels and _NO_LABELS in str(error)
                explain(error, inputs, batch, is_spread=self.forward is None)
                raise
        if not with_labels or (loss := field_of(result, "loss")) is None:
            return Called(result, None, keeper)
        return Called(result, losses.own_loss(loss), keeper)

    def despite_squeeze(self, count: int, run: Callable[[], Result]) -> Result:
        """Calls `run`, retrying under a `SqueezeGuard` if it fails on a batch of one.

        If that helps, the guard stays on for later batches of one.
        """
        try:
            return run()
        except USER_CODE_ERRORS:
            if count > 1 or self._squeezes:
                raise
            self._squeezes = SqueezeGuard()
            with contextlib.suppress(*USER_CODE_ERRORS):
                result = run()
                if self._squeezes.was_needed:
                    return result
            self._squeezes = None
            raise

    def interpret(self, called: Called, batch: Batch) -> Prediction:
        result, own_loss, keeper = called
        output = result if isinstance(result, Tensor) else field_of(result, "logits")
        if output is None and own_loss and isinstance(own_loss.value, Tensor):
            output = own_loss.value.mean().expand(len(batch))
            own_loss = own_loss._replace(is_output=True)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(result).__name__
            raise Refusal(
                f"The model returned a {found}, not a floating-point tensor or an object with "
                ".logits. Pass forward=lambda model, inputs: ... to pick the output."
            )
        returned = output
        if output.shape[:1] != (len(batch),):
            if len(batch) > 1:
                raise Refusal(
                    f"The model turned {len(batch)} examples into an output of shape "
                    f"{tuple(output.shape)}. Pass forward= to put the examples on its first axis. "
                    "If that is their loss, pass batch_size=1 and loss=lambda output, _: output."
                )
            # The model ends in .squeeze().
            output = output[None]
        if own_loss and (call := own_loss.call):
            is_split = len(batch) == 1 or follows_by_shape(call.input, output)
            own_loss = own_loss._replace(call=call if is_split and call.input.numel() else None)
        output = output.to(torch.promote_types(output.dtype, self.dtype))
        targets = self.targets(batch, output)
        axes = class_axes(output, targets) if is_labels(targets) and targets.ndim > 1 else []
        axes = [axis for axis in axes if axis != self.length_axis]
        self.class_axis = axes[0] if len(axes) == 1 else self.class_axis
        probabilities = keeper.behind(returned, output) if keeper else None
        # The graph shows what no mode sees, as in TorchScript. With no graph, trust the last pass.
        kind = kind_in_graph(output) if output.requires_grad else self._last_step
        if probabilities is None and kind:
            probabilities = Probabilities.from_values(kind, output)
        self.has_seen_output, self._last_step = True, probabilities.kind if probabilities else None
        added = (True, output.ndim > returned.ndim) if bundle_in(batch.targets) else ()
        return Prediction(output, targets, own_loss, self.class_axis, probabilities, added)

    def predict(
        self, batch: Batch, with_labels: bool = False, is_channels_last: bool = False
    ) -> Prediction:
        def run() -> Called:
            inputs = self.inputs(batch, with_labels, is_channels_last)
            return self.call(inputs, with_labels, batch)

        try:
            return self.interpret(self.despite_squeeze(len(batch), run), batch)
        except TypeError:
            if not (with_labels and batch.label_key and self.refuses_labels):
                raise
        return self.predict(batch, False, is_channels_last)

    def _taken_as_they_are(
        self, batch: Batch, with_labels: bool, wide: Collection[int]
    ) -> list[int]:
        """Which of the `wide` inputs (wider than the weights) the model accepts unrounded."""
        given = self._arguments(sample := batch.take(slice(2)), with_labels)

        def runs(kept: Collection[int]) -> bool:
            inputs = _moved_to(given, self.device, self.model_dtype, kept)
            try:
                # A copy in training must keep its statistics and its random draws.
                with evaluating(self.model, ()):
                    self.call(inputs, with_labels, sample)
            except (*USER_CODE_ERRORS, TypeError):
                return False
            return True

        if runs(wide):
            return list(wide)
        kept: list[int] = []
        for place in wide if len(wide) > 1 else ():
            kept += [place] if runs([*kept, place]) else []
        return kept

    def _feed_decoders(self, stack: contextlib.ExitStack, batch: Batch) -> None:
        """Gives an encoder-decoder the texts that it is to write, which are the targets.

        A user's own module gets a mapping's labels itself, and with a pair runs as in training.
        """
        is_direct = is_model(self.model)
        if not (batch.label_key if self.forward else is_direct):
            return
        targets = leaves(map_leaves(unpacked, batch.targets))
        texts = [leaf for leaf in targets if is_labels(leaf) and leaf.ndim == 2]
        for model in self._seq2seq if texts else ():
            is_clear = is_direct and len(texts) == 1
            feed_decoder(stack, model, sent(texts[0], self.device, copy=True) if is_clear else None)

    def _arguments(self, batch: Batch, with_labels: bool) -> Any:
        inputs = map_leaves(unpacked, batch.inputs)
        if self._seq2seq and self.forward is None and not is_model(self.model):
            # It may pass them on, for the decoder to read.
            with_labels = self.takes_labels(batch)
        if not (with_labels and batch.label_key):
            return inputs
        key = batch.label_key if batch.label_key in self.signature.parameters else "labels"
        return {**inputs, key: map_leaves(unpacked, batch.targets)}

    def _run(self, inputs: Any) -> Any:
        if self.forward is not None:
            return self.forward(self.model, inputs)
        if isinstance(inputs, dict):
            return self.model(**inputs)
        return self.model(*inputs) if type(inputs) is tuple else self.model(inputs)


def field_of(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _would_round(leaf: Any, dtype: torch.dtype) -> bool:
    is_real = isinstance(leaf, Tensor) and leaf.is_floating_point()
    return is_real and leaf.dtype != dtype and leaf.dtype.itemsize >= dtype.itemsize


def _moved_to(tree: Any, device: torch.device, dtype: torch.dtype, kept: Collection[int]) -> Any:
    """Copies `tree` to `device`. Floats take `dtype`, except the leaves numbered in `kept`."""
    places = itertools.count()

    def move(tensor: Tensor) -> Tensor:
        is_cast = next(places) not in kept and tensor.is_floating_point()
        return sent(tensor, device, dtype if is_cast else tensor.dtype, copy=True)

    return map_tensors(move, tree)
