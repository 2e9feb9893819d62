"""How a model is to be trained, and the copy that training starts from."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gengap_fast.common.messages import (
    Refusal,
    listed,
    require_choice,
    require_integer,
    require_number,
)
from gengap_fast.common.naming import Selection, walk_modules
from gengap_fast.common.randomness import seed_all
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.ecosystems.transformers import turn_cache_off
from gengap_fast.gradients.engine.ranks import outside_the_group
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.gradients.model.parameters import choose_parameters
from gengap_fast.gradients.model.protection import TURN
from gengap_fast.gradients.model.runner import Forward, ModelRunner
from gengap_fast.gradients.model.state import evaluating, use_full_precision, use_plain_torch

MakeOptimizer = Callable[[Any], Optimizer]
MakeScheduler = Callable[[Any], Any]
Globs = str | Iterable[str]


@dataclass(frozen=True)
class Recipe:
    original: nn.Module
    optimizer: MakeOptimizer
    epochs: int
    batch_size: int
    scheduler: MakeScheduler | None
    scheduler_step: str | None
    clip: float | None
    stay_in_eval: Globs | None
    seed: int
    loss: Loss | None
    forward: Forward | None
    length_axis: int = 0  # as the runner has it, if a plan has found one
    # What the model and the loss run under.
    mode: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext

    def __post_init__(self) -> None:
        if not callable(self.optimizer):
            raise Refusal(
                "optimizer must be a function of the parameters, as each run needs its own: "
                "optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1)."
            )
        if self.scheduler is not None and not callable(self.scheduler):
            raise Refusal(
                "scheduler must be a function of the optimizer, as each run needs its own: "
                "scheduler=lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 30)."
            )
        if self.scheduler_step is not None:
            require_choice("scheduler_step", self.scheduler_step, ("batch", "epoch"))
        for name, least in (("epochs", 1), ("batch_size", 1), ("seed", 0)):
            vars(self)[name] = require_integer(name, getattr(self, name), least)
        if self.clip is not None:
            vars(self)["clip"] = require_number("clip", self.clip, above=0, infinite=True)
        Scalar("loss", self.loss)


@contextlib.contextmanager
def starting_point(recipe: Recipe) -> Iterator[nn.Module]:
    """Yields a copy of the model for `set_modes`. The original and the random state are kept."""
    with TURN, contextlib.ExitStack() as stack:
        devices = {p.device for p in choose_parameters(recipe.original, None).values()}
        modules = list((start := copy_of(recipe.original)).modules())
        stack.enter_context(evaluating(recipe.original, ()))
        use_plain_torch(stack, modules, devices)
        use_full_precision(stack, modules, devices)
        turn_cache_off(stack, modules)
        yield start


def set_modes(recipe: Recipe, start: nn.Module, train: Examples) -> None:
    """Puts `start` in train mode, but for `stay_in_eval`. Raises if its own modes say otherwise."""
    named = {prefix[:-1]: module for prefix, _, module in walk_modules(start)}
    in_eval = [name for name, module in named.items() if not getattr(module, "training", False)]
    is_in_doubt = recipe.stay_in_eval is None and 0 < len(in_eval) < len(named)
    given = copy_of(start) if is_in_doubt else None
    start.train()
    if recipe.stay_in_eval:
        selection = Selection(recipe.stay_in_eval, "stay_in_eval")
        for name, module in named.items():
            if selection.chooses(name, (), module):  # type: ignore[arg-type]
                module.eval()
        selection.require_matches(filter(None, named))
    if given is None or not (changed := [name for name in in_eval if named[name].training]):
        return
    batch = train.first(max(recipe.batch_size, 2))
    pairs = zip(*(_traces(recipe, model, batch) for model in (given, copy_of(start))), strict=False)
    if not all(a.shape == b.shape and a.allclose(b, equal_nan=True) for a, b in pairs):
        tops = [
            name for name in changed if name and (name.rpartition(".")[0] or None) not in changed
        ]
        raise Refusal(
            f"The model is partly in eval mode ({listed(tops or changed, 3)}), as from_pretrained "
            "leaves a backbone, and that changes how it trains. Call model.train() first. For "
            "parts that are meant to stay in eval mode, pass stay_in_eval= with their names."
        )


def _traces(recipe: Recipe, model: nn.Module, batch: Batch) -> list[Tensor]:
    """What a forward pass leaves. A draw shows dropout that has only zeros to drop, as yet."""
    runner = ModelRunner(model, recipe.forward, None)
    seed_all(0, runner.device)
    with torch.no_grad(), outside_the_group():
        output = runner.predict(batch, recipe.loss is None and runner.takes_labels(batch)).output
    return [output, torch.rand(1, device=runner.device), *model.buffers()]
