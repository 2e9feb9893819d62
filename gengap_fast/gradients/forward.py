"""Calls the model on a batch."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gengap_fast.common.naming import PARALLEL_WRAPPERS
from gengap_fast.gradients.batches import Batch, map_leaves
from gengap_fast.gradients.graph import follows_by_shape
from gengap_fast.gradients.own_loss import LossTap, OwnLoss
from gengap_fast.gradients.write_guard import WriteGuard

Forward = Callable[[Any, Any], Any]


class Prediction(NamedTuple):
    output: Tensor  # with the examples on axis 0, in the working dtype
    targets: Any  # on the output's device
    own_loss: OwnLoss | None  # what the model made of its `labels`


class Predictor:
    def __init__(self, model: nn.Module, forward: Forward | None, guarded: bool = True) -> None:
        """A copy that is being trained needs no guard against writes."""
        if forward is not None and not callable(forward):
            raise TypeError("forward must be a function (model, inputs) -> output.")
        first = next(p for p in model.parameters() if p.is_floating_point())
        self.device, self.model_dtype = first.device, first.dtype
        self.dtype = torch.float64 if first.dtype == torch.float64 else torch.float32
        self.refuses_labels = False
        self.splits_own_loss = True
        self.copies_data = True
        self.forward = forward
        self.write_guard = WriteGuard(model)
        self._guard = self.write_guard if guarded else contextlib.nullcontext()
        # DDP's own forward would make its reducer wait for a backward pass that never comes.
        inner: Any = getattr(model, "_orig_mod", model)
        self.model = inner.module if isinstance(inner, PARALLEL_WRAPPERS) else model

    def takes_labels(self, batch: Batch) -> bool:
        """Whether the model can be given the batch's `labels`, to compute a loss of its own."""
        if self.refuses_labels or not batch.from_labels:
            return False
        call = getattr(self.model, "_orig_mod", self.model).forward
        arguments = inspect.signature(call).parameters
        if self.forward is None:
            return "labels" in arguments or any(a.kind is a.VAR_KEYWORD for a in arguments.values())
        if "labels" in arguments and math.prod(np.shape(batch.targets)[1:]) > 1:
            raise ValueError(
                "With forward=, the model's own loss is out of reach, and it may shift its labels. "
                "Pass loss=, or pass (inputs, labels) as a pair to use the labels as they stand."
            )
        return False

    def named_inputs(self, batch: Batch) -> dict[str, Any]:
        """By the names of the arguments that they go to, where those are known."""
        if isinstance(batch.inputs, dict):
            return batch.inputs
        if type(batch.inputs) is not tuple or self.forward is not None:
            return {}
        call = getattr(self.model, "_orig_mod", self.model).forward
        names = inspect.signature(call).parameters if inspect.ismethod(call) else ()
        return dict(zip(names, batch.inputs, strict=False))

    def inputs(self, batch: Batch, with_labels: bool) -> Any:
        """Copies, as the model may write to its inputs."""
        inputs = {**batch.inputs, "labels": batch.targets} if with_labels else batch.inputs
        return _moved_to(inputs, self.device, self.model_dtype, self.copies_data)

    def call(self, inputs: Any, with_labels: bool) -> tuple[Any, OwnLoss | None]:
        """What the model returns, and the loss in it."""
        if not with_labels:
            return self._call(inputs), None
        with LossTap() as tap:
            result = self._call(inputs)
        if (loss := _field(result, "loss")) is None:
            return result, None
        return result, OwnLoss(loss, tap.call_behind(loss) if self.splits_own_loss else None)

    def _call(self, inputs: Any) -> Any:
        with self._guard:
            if self.forward is not None:
                return self.forward(self.model, inputs)
            if isinstance(inputs, dict):
                return self.model(**inputs)
            return self.model(*inputs) if type(inputs) is tuple else self.model(inputs)

    def interpret(self, called: tuple[Any, OwnLoss | None], batch: Batch) -> Prediction:
        result, own_loss = called
        output = result if isinstance(result, Tensor) else _field(result, "logits")
        if not isinstance(output, Tensor) or not output.is_floating_point():
            found = output.dtype if isinstance(output, Tensor) else type(result).__name__
            raise TypeError(
                f"The model returned a {found}, not a floating-point tensor or an object with "
                ".logits. Pass forward=lambda model, inputs: ... to pick the output."
            )
        if output.shape[:1] != (len(batch),):
            if len(batch) > 1:
                raise ValueError(
                    f"The model turned {len(batch)} examples into an output of shape "
                    f"{tuple(output.shape)}. Pass forward= to put the examples on its first axis."
                )
            # The model ends in .squeeze().
            output = output[None]
        if own_loss and own_loss.call and not follows_by_shape(own_loss.call.input, output):
            own_loss = OwnLoss(own_loss.value, None)
        targets = _moved_to(batch.targets, output.device, self.dtype, self.copies_data)
        return Prediction(output.to(self.dtype), targets, own_loss)

    def predict(self, batch: Batch, with_labels: bool = False) -> Prediction:
        return self.interpret(self.call(self.inputs(batch, with_labels), with_labels), batch)


def _field(result: Any, name: str) -> Any:
    return result.get(name) if isinstance(result, Mapping) else getattr(result, name, None)


def _moved_to(tree: Any, device: torch.device, dtype: torch.dtype, copy: bool) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, dtype if leaf.is_floating_point() else leaf.dtype, copy=copy)
        return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(move, tree)
