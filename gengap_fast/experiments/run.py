"""One training run on a copy of the user's model, which can be forked at any step."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from gengap_fast.common.messages import Refusal
from gengap_fast.common.randomness import seed_all
from gengap_fast.data.batches import Batch, require_finite
from gengap_fast.data.classes import checked_labels
from gengap_fast.data.examples import Examples
from gengap_fast.data.trees import map_leaves, tensors_in, unpacked
from gengap_fast.ecosystems.transformers import turn_cache_off
from gengap_fast.experiments.binary import as_classes
from gengap_fast.experiments.steps import require_no_batch_norm, step_loss
from gengap_fast.gradients.checks.intent import require_as_meant
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss, as_plain_loss, example_losses
from gengap_fast.gradients.model.copies import copy_of, require_independent, require_own_parameters
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.gradients.model.runner import Forward, ModelRunner, Prediction
from gengap_fast.gradients.model.state import evaluating, use_plain_torch
from gengap_fast.networks.layers import read_layers

MakeOptimizer = Callable[[Any], Optimizer]
MakeScheduler = Callable[[Any], Any]

_LEAST_EVALUATED_TOGETHER = 64


class Recipe(NamedTuple):
    original: nn.Module
    optimizer: MakeOptimizer
    scheduler: MakeScheduler | None
    loss: Loss | None
    forward: Forward | None
    batch_size: int


class Score(NamedTuple):
    loss: float
    error: float | None  # None if the targets are no class labels


@contextlib.contextmanager
def starting_point(recipe: Recipe) -> Iterator[nn.Module]:
    """Yields a copy of the model in train mode, and protects the original and the random state."""
    if not callable(recipe.optimizer):
        raise Refusal(
            "optimizer must be a function of the parameters, as each run needs its own: "
            "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
        )
    if recipe.scheduler is not None and not callable(recipe.scheduler):
        raise Refusal(
            "scheduler must be a function of the optimizer, as each run needs its own: "
            "scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 30)."
        )
    Scalar("loss", recipe.loss)
    with TURN, contextlib.ExitStack() as stack:
        devices = {p.device for p in choose_parameters(recipe.original, None).values()}
        start = copy_of(recipe.original)
        # In a model that is in train mode, a part in eval mode is meant to stay so.
        if not start.training:
            start.train()
        stack.enter_context(evaluating(recipe.original, ()))
        use_plain_torch(stack, list(start.modules()), devices)
        turn_cache_off(stack, start.modules())
        yield start


class Run:
    def __init__(
        self, recipe: Recipe, model: nn.Module, memo: dict[int, Any] | None = None
    ) -> None:
        self._recipe = recipe
        self.model = copy_of(model, memo)
        self._parameters = list(self.model.parameters())
        self._runner = ModelRunner(self.model, recipe.forward, None)
        self.optimizer = _own_optimizer(recipe.optimizer, self.model)
        # Checked before a scheduler is made, as that wraps `step` too.
        self._is_step_wrapped = "step" in vars(self.optimizer)
        self.scheduler = recipe.scheduler(self.optimizer) if recipe.scheduler else None
        if recipe.scheduler and getattr(self.scheduler, "optimizer", 0) is not self.optimizer:
            raise Refusal("scheduler must return a scheduler of the optimizer that it is given.")
        self._steps_by_batch = _steps_by_batch(self.scheduler)
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._losses: list[Tensor] = []
        self._steps = self._epochs = 0
        self._has_scored = False
        # A check at each step would wait for a GPU, so `require_usable` makes them all.
        self._checks_ahead = self._runner.device.type != "cpu"

    def fork(self) -> "Run":
        """An independent copy of this run, which would go on exactly as this one does."""
        memo: dict[int, Any] = {}
        twin = Run(self._recipe, self.model, memo)
        memo |= {id(self.optimizer): twin.optimizer, id(self.scheduler): twin.scheduler}
        twin._set_state(copy.deepcopy(self._state(), memo))
        return twin

    def saved(self) -> Any:
        """A snapshot for `restore`: trained parameters, buffers, optimizer and scheduler state."""
        tensors = [tensor.detach().clone() for tensor in (*self.trained(), *self.model.buffers())]
        return tensors, copy.deepcopy(self._state(), self._own_objects())

    def restore(self, saved: Any) -> None:
        tensors, state = saved
        for tensor, values in zip((*self.trained(), *self.model.buffers()), tensors, strict=True):
            tensor.data.copy_(values)
        self._set_state(copy.deepcopy(state, self._own_objects()))

    def trained(self) -> list[Tensor]:
        groups = self.optimizer.param_groups
        return [p for group in groups for p in group["params"] if p.requires_grad]

    @property
    def has_hooks(self) -> bool:
        """Whether a hook or wrapper could change a step, as one that clips gradients does."""
        own = self.optimizer
        hooks: list[Any] = [own._optimizer_step_pre_hooks, own._optimizer_step_post_hooks]
        for parameter in self.trained():
            hooks += parameter._backward_hooks, parameter._post_accumulate_grad_hooks
        for module in self.model.modules():
            hooks += module._backward_hooks, module._backward_pre_hooks
        return self._is_step_wrapped or any(hooks)

    def predict(self, batch: Batch, offers_labels: bool) -> Prediction:
        return self._runner.predict(batch, offers_labels and self._runner.takes_labels(batch))

    def step(
        self,
        parts: list[Batch],
        seed: int,
        observe: Callable[[list[Prediction]], None] | None = None,
    ) -> None:
        """Takes one training step, calling `observe` between the backward pass and the update."""
        self.begin_step()
        predictions, loss = self._backward(parts, seed)
        self._losses.append(loss)
        if observe:
            observe(predictions)
        if self._needs_closure:
            known = [loss]
            self.optimizer.step(lambda: known.pop() if known else self._backward(parts, seed)[1])  # type: ignore[arg-type, return-value]
        else:
            self.optimizer.step()

    def begin_step(self) -> None:
        # The scheduler steps here for the previous batch, so never past the end of the run.
        if self._steps and self._steps_by_batch:
            self._step_scheduler()
        self._steps += 1

    def end_epoch(self) -> None:
        mean, self._losses = torch.stack(self._losses).mean(), []
        self._epochs += 1
        if (
            not torch.stack([mean, *(p.detach().sum().to(mean) for p in self.parameters())])
            .isfinite()
            .all()
        ):
            raise Refusal(
                f"Training diverged in epoch {self._epochs}: the loss or a weight is not finite. "
                "Lower the learning rate, and check the data for NaN."
            )
        self.schedule_epoch(mean)

    def schedule_epoch(self, mean_loss: Tensor | float) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(float(mean_loss))
        elif self.scheduler is not None and not self._steps_by_batch:
            self.scheduler.step()

    @property
    def dtype(self) -> torch.dtype:
        return self._runner.model_dtype

    def parameters(self) -> list[Tensor]:
        return [p for p in self._parameters if p.is_floating_point()]

    def score(self, examples: Examples) -> Score:
        """The mean loss and error over `examples`, in eval mode."""
        size = max(self._recipe.batch_size, _LEAST_EVALUATED_TOGETHER)
        with self.in_eval_mode():
            sums = [self._sums(batch) for batch in examples.by_shape().batches(size)]
        counts = [own for _, own in sums if own is not None]
        labelled = sum(count for _, count in counts) if len(counts) == len(sums) else 0
        error = sum(wrong for wrong, _ in counts) / labelled if labelled else None
        return Score(sum(loss for loss, _ in sums) / len(examples), error)

    def require_usable(self, examples: Examples) -> None:
        """Raises for examples that the model cannot take, by scoring suspect batches.

        NaN or infinity alone is no fault, as a mask may hold it. On a GPU, all batches are scored.
        """
        with self.in_eval_mode():
            require_as_meant(self._runner, examples, Scalar("loss", self._recipe.loss))
        for batch in examples.by_shape().batches(
            max(self._recipe.batch_size, _LEAST_EVALUATED_TOGETHER)
        ):
            tensors = tensors_in(map_leaves(unpacked, (batch.inputs, batch.targets)))
            if self._checks_ahead or not all(tensor.sum().isfinite() for tensor in tensors):
                self.score(Examples.of(batch))

    def folded_weights(self, sample: Batch) -> list[Tensor]:
        frozen = [p for p in self.parameters() if not p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad = True
        with self.in_eval_mode():
            layers, _ = read_layers(self._runner, {}, sample)
        for parameter in frozen:
            parameter.requires_grad = False
        return [layer.weight for layer in layers]

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        flags = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        yield
        self.model.train()
        for module, flag in flags:
            if module.training != flag:
                module.training = flag

    def _state(self) -> Any:
        """The run's counters and the optimizer's and scheduler's attributes.

        A state dict would omit some. Hooks and a patched `step` are left out: the user's factory
        adds them.
        """
        kept = [
            {k: v for k, v in vars(own).items() if k != "step" and not k.endswith("_hooks")}
            for own in filter(None, (self.optimizer, self.scheduler))
        ]
        return kept, self._losses, self._steps, self._epochs

    def _set_state(self, state: Any) -> None:
        kept, self._losses, self._steps, self._epochs = state
        for own, values in zip((self.optimizer, self.scheduler), kept, strict=False):
            vars(own).update(values)

    def _own_objects(self) -> dict[int, Any]:
        """A `deepcopy` memo of the objects that a copy of the state shares with this run."""
        return {id(own): own for own in (self.optimizer, self.scheduler, *self._parameters)}

    def _step_scheduler(self) -> None:
        assert self.scheduler is not None
        self.scheduler.step()
        for part in schedulers_in(self.scheduler):
            # torch raises one step later, and first takes the rate up again.
            if isinstance(part, OneCycleLR) and part.last_epoch >= part.total_steps:
                raise Refusal(
                    f"OneCycleLR ends after {part.total_steps} steps, and the run goes on. It "
                    "steps after each batch, so give it epochs= and "
                    "steps_per_epoch=math.ceil(len(train) / batch_size)."
                )

    def _takes_labels(self, batch: Batch) -> bool:
        return self._recipe.loss is None and self._runner.takes_labels(batch)

    def _backward(self, parts: list[Batch], seed: int) -> tuple[list[Prediction], Tensor]:
        if len(parts) > 1:
            require_no_batch_norm(self.model, parts)
        # Each step has its own seed, so that runs draw the same masks whatever came before.
        seed_all(seed, self._runner.device)
        for parameter in self._parameters:
            parameter.grad = None
        predictions, loss = self._differentiated(parts)
        return predictions, loss.detach()

    def _differentiated(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        predictions, loss = self._forward(parts)
        loss.backward()
        return predictions, loss

    def _forward(self, parts: list[Batch]) -> tuple[list[Prediction], Tensor]:
        with checked_labels(self._checks_ahead):
            try:
                predictions = [self.predict(part, self._recipe.loss is None) for part in parts]
            except ValueError as error:
                if "more than 1 value per channel" not in str(error):
                    raise
                raise Refusal(
                    "Batch norm cannot train on a batch of one example. Choose a batch_size that "
                    "leaves more than one for the last batch."
                ) from error
            loss = self._loss(predictions, parts)
        if self._steps == 1:
            require_independent(loss, self._recipe.original)
            require_own_parameters(loss, self.model)
        return predictions, loss

    def _loss(self, predictions: list[Prediction], parts: list[Batch]) -> Tensor:
        return step_loss(self._recipe.loss, predictions, parts)

    def _sums(self, batch: Batch) -> tuple[float, tuple[int, int] | None]:
        """The total loss, and for a classifier the numbers of errors and of labels that count."""
        loss, with_labels = self._recipe.loss, self._takes_labels(batch)
        # The graph shows how the model's own loss splits, and what its output is.
        with torch.set_grad_enabled(with_labels or not self._has_scored):
            prediction = self._runner.predict(batch, with_labels)
            if (own := prediction.own_loss) is not None and as_plain_loss(own, batch) is None:
                losses = own.value.mean().expand(len(batch))
                # This loss does not say which example is at fault.
                for row in range(len(batch)) if len(batch) > 1 and not losses[0].isfinite() else ():
                    self._sums(batch.take([row]))
            else:
                losses = example_losses(loss, prediction, batch)
        require_finite([("loss", losses := losses.detach().double())], "{}", batch)
        self._has_scored = True
        if (classes := as_classes(prediction, batch, loss)) is None:
            return float(losses.sum()), None
        counted = classes.weights != 0
        return float(losses.sum()), (
            int((counted & ~(classes.gaps() > 0)).sum()),
            int(counted.sum()),
        )


def schedulers_in(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for one in inner for part in schedulers_in(one))]


def _steps_by_batch(scheduler: Any) -> bool:
    """Whether the scheduler, or one inside it, steps after each batch and not each epoch.

    This follows the documentation of torch's and transformers' schedulers.
    """
    parts = schedulers_in(scheduler)
    rules = (getattr(rule, "func", rule) for p in parts for rule in getattr(p, "lr_lambdas", ()))
    return any(isinstance(part, CyclicLR | OneCycleLR) for part in parts) or any(
        getattr(rule, "__module__", None) == "transformers.optimization" for rule in rules
    )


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
