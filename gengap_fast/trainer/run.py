"""One training run, on its own copy of the model."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gengap_fast.common.messages import Refusal
from gengap_fast.common.progress import Advance
from gengap_fast.common.randomness import seed_all
from gengap_fast.common.tensors import sent
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import checked_labels
from gengap_fast.gradients.engine.ranks import outside_the_group
from gengap_fast.gradients.losses.per_batch import (
    batch_loss,
    label_counts,
    no_batch,
    rows_read,
    scaling_shares,
)
from gengap_fast.gradients.losses.per_example import example_losses
from gengap_fast.gradients.model.copies import copy_of, require_independent, require_own_parameters
from gengap_fast.gradients.model.runner import ModelRunner, Prediction
from gengap_fast.trainer.recipe import MakeOptimizer, Recipe
from gengap_fast.trainer.schedules import Schedule
from gengap_fast.trainer.steps import Step


class Run:
    """A plain training loop. Another way to get the gradients overrides `backward`."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        weights: Tensor | None = None,
        memo: dict[int, Any] | None = None,
    ) -> None:
        """`weights` scale each training example's share of its batch's loss."""
        self.recipe, self.weights = recipe, weights
        self.model = copy_of(model, memo)
        self._parameters = list(self.model.parameters())
        self.runner = ModelRunner(self.model, recipe.forward, None)
        self.runner.length_axis = recipe.length_axis
        self.optimizer = _own_optimizer(recipe.optimizer, self.model)
        self.schedule = Schedule(recipe, self.optimizer)
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._losses: list[Tensor] = []
        self._last_loss = torch.zeros(())
        self.step_count = self._epochs = 0
        # A check at each step would wait for a GPU, so `require_usable` makes them all.
        self.checks_ahead = self.runner.device.type != "cpu"

    def fork(self) -> "Run":
        """An independent copy of this run, which would go on exactly as this one does."""
        memo: dict[int, Any] = {}
        twin = Run(self.recipe, self.model, self.weights, memo)
        memo |= dict(zip(map(id, self._stateful()), twin._stateful(), strict=True))
        twin._set_state(copy.deepcopy(self._state(), memo))
        return twin

    def saved(self) -> Any:
        """A snapshot for `restore`: trained parameters, buffers, optimizer and scheduler state."""
        tensors = [tensor.detach().clone() for tensor in self.tensors()]
        return tensors, copy.deepcopy(self._state(), self._own_objects())

    def restore(self, saved: Any) -> None:
        tensors, state = saved
        for tensor, values in zip(self.tensors(), tensors, strict=True):
            tensor.data.copy_(values)
        self._set_state(copy.deepcopy(state, self._own_objects()))

    def parameters(self) -> list[Tensor]:
        return [p for p in self._parameters if p.is_floating_point()]

    def trained(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.requires_grad]

    def tensors(self) -> list[Tensor]:
        """Those of the model that training can change."""
        return [*self.trained(), *self.model.buffers()]

    def predict(self, batch: Batch, offers_labels: bool) -> Prediction:
        # Or SyncBatchNorm would mix the statistics of different runs.
        with outside_the_group():
            return self.runner.predict(batch, offers_labels and self.runner.takes_labels(batch))

    def take(self, steps: Iterable[Step], advance: Advance = lambda amount: None) -> None:
        for parts, seed, ends_epoch in steps:
            self.step(parts, seed)
            if ends_epoch:
                self.end_epoch()
            advance(1)

    def step(
        self,
        parts: list[Batch],
        seed: int,
        observe: Callable[[list[Prediction]], None] | None = None,
    ) -> None:
        """Takes one training step, calling `observe` between the backward pass and the update."""
        # The scheduler steps here for the previous batch, so never past the end of the run.
        if self.step_count:
            self.schedule.after("batch", self.step_count, self._last_loss)
        self.step_count += 1
        if len(parts) > 1 and has_batch_norm(self.model):
            raise no_batch(parts, "batch norm needs them in one batch")

        def evaluated() -> tuple[list[Prediction], Tensor]:
            seed_all(seed, self.runner.device)
            torch.clear_autocast_cache()
            for parameter in self._parameters:
                parameter.grad = None
            # Checkpointing and runs that train together call the model in other ways.
            with outside_the_group(), checked_labels(self.checks_ahead):
                return self.backward(parts)

        predictions, self._last_loss = evaluated()
        self._losses.append(self._last_loss)
        if observe:
            observe(predictions)
        if self._needs_closure:
            known = [self._last_loss]
            self.optimizer.step(lambda: known.pop() if known else evaluated()[1])  # type: ignore[arg-type, return-value]
        else:
            self.optimizer.step()

    def backward(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        """Leaves the step's gradients in `.grad`, clipped. The loss that it gives has no graph."""
        predictions, loss = self.forward(parts)
        with self.weighing(predictions, weights := self.weights_of(parts)):
            loss.backward()
        if self.recipe.clip:
            nn.utils.clip_grad_norm_(self.trained(), self.recipe.clip)
        return predictions, self.weighted_value(loss, predictions, parts, weights)

    def forward(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        with self.recipe.mode():
            try:
                predictions = [self.predict(part, self.recipe.loss is None) for part in parts]
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise Refusal(
                    "Batch norm cannot train on a batch of one example. Choose a batch_size that "
                    "leaves more than one for the last batch."
                ) from error
            loss = batch_loss(self.recipe.loss, predictions, parts)
        if self.step_count == 1:
            require_independent(loss, self.recipe.original)
            require_own_parameters(loss, self._parameters)
        return predictions, loss

    def weights_of(self, parts: list[Batch]) -> Tensor | None:
        if self.weights is None:
            return None
        own = self.weights[..., torch.cat([part.rows for part in parts])]
        return sent(own, self.runner.device, self.runner.dtype)

    def weighing(
        self, predictions: list[Prediction], weights: Tensor | None
    ) -> contextlib.AbstractContextManager[None]:
        """In this context, a backward pass gives the gradient of the weighted loss."""
        if weights is None:
            return contextlib.nullcontext()
        heads = [rows_read(self.recipe.loss, prediction) for prediction in predictions]
        return scaling_shares(heads, weights.split([len(one.output) for one in predictions]))

    def weighted_value(
        self,
        loss: Tensor,
        predictions: list[Prediction],
        parts: list[Batch],
        weights: Tensor | None,
    ) -> Tensor:
        """The weighted loss, if the optimizer or the scheduler reads it. Else the plain one."""
        if weights is None or not (self._needs_closure or self.schedule.follows_loss):
            return loss.detach()
        shares = [
            example_losses(self.recipe.loss, prediction, part).detach() * label_counts(prediction)
            for prediction, part in zip(predictions, parts, strict=True)
        ]
        own = torch.cat(shares)
        return loss.detach() * ((own * weights.detach()).sum() / own.sum()).nan_to_num(1)

    def end_epoch(self) -> None:
        mean, self._losses = torch.stack(self._losses).mean(), []
        self._epochs += 1
        sums = [mean, *(p.detach().sum().to(mean) for p in self.parameters())]
        if not torch.stack(sums).isfinite().all():
            raise Refusal(
                f"Training diverged in epoch {self._epochs}: the loss or a weight is not finite. "
                "Lower the learning rate, and check the data for NaN."
            )
        self.schedule.after("epoch", self._epochs, mean)

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        flags = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        torch.clear_autocast_cache()
        yield
        self.model.train()
        for module, flag in flags:
            if module.training != flag:
                module.training = flag

    def _stateful(self) -> list[Any]:
        return [own for own in (self.optimizer, self.schedule.scheduler) if own is not None]

    def _state(self) -> Any:
        """The run's counters and the optimizer's and scheduler's attributes.

        A state dict would omit some. Hooks and a patched `step` are left out: the user's factory
        adds them.
        """
        kept = [
            {k: v for k, v in vars(own).items() if k != "step" and not k.endswith("_hooks")}
            for own in self._stateful()
        ]
        return kept, self._losses, self._last_loss, self.step_count, self._epochs

    def _set_state(self, state: Any) -> None:
        kept, self._losses, self._last_loss, self.step_count, self._epochs = state
        for own, values in zip(self._stateful(), kept, strict=True):
            vars(own).update(values)

    def _own_objects(self) -> dict[int, Any]:
        """A `deepcopy` memo of the objects that a copy of the state shares with this run."""
        return {id(own): own for own in (*self._stateful(), *self._parameters)}


def has_batch_norm(model: nn.Module) -> bool:
    """Whether a layer normalizes by its batch's statistics."""
    kind = nn.modules.batchnorm._BatchNorm
    return any(isinstance(module, kind) and module.training for module in model.modules())


def _own_optimizer(make: MakeOptimizer, model: nn.Module) -> Optimizer:
    # A list, as a function that makes two groups goes through it twice.
    optimizer = make(list(model.parameters()))
    if not isinstance(optimizer, Optimizer):
        raise Refusal(f"optimizer returned a {type(optimizer).__name__}, not a torch optimizer.")
    own = set(map(id, model.parameters()))
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise Refusal(
            "optimizer must be made from the parameters that it is given, which are a copy's: "
            "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
        )
    return optimizer
