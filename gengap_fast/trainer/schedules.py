"""Steps a learning-rate scheduler as its user's own loop would."""

import inspect
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from gengap_fast.common.messages import Refusal
from gengap_fast.ecosystems import timm
from gengap_fast.ecosystems.transformers import is_schedule
from gengap_fast.trainer.recipe import Recipe

# The attributes in which torch's schedulers keep a number of steps.
_HORIZONS = ("T_max", "T_0", "milestones", "_milestones", "step_size", "total_iters")


class Schedule:
    def __init__(self, recipe: Recipe, optimizer: Optimizer) -> None:
        self.scheduler = own = recipe.scheduler(optimizer) if recipe.scheduler else None
        if recipe.scheduler and getattr(own, "optimizer", 0) is not optimizer:
            raise Refusal("scheduler must return a scheduler of the optimizer that it is given.")
        self.follows_loss = isinstance(own, lr_scheduler.ReduceLROnPlateau)
        self._is_timms = timm.is_counting_scheduler(own)
        self._unit = None
        if own is not None and not self._is_timms:
            self._unit = recipe.scheduler_step or _unit(own, recipe.epochs)
            needs = inspect.signature(type(own).step).parameters.values()
            if sum(one.default is one.empty for one in needs) > 1 + self.follows_loss:
                raise Refusal(
                    f"The scheduler {type(own).__name__} needs arguments for its step. Use one of "
                    "torch's, or give retrain your own loop as fit=."
                )

    def after(self, unit: str, count: int, loss: Tensor) -> None:
        """Tells of the end of the `count`-th "batch" or "epoch", which had this mean `loss`."""
        own: Any = self.scheduler
        if self._is_timms:
            timm.step(own, unit, count)
        elif unit == self._unit:
            own.step(*[float(loss)] if self.follows_loss else [])
        for part in _parts(own) if unit == self._unit == "batch" else ():
            # torch raises one step later, and first takes the rate up again.
            if isinstance(part, lr_scheduler.OneCycleLR) and part.last_epoch >= part.total_steps:
                raise Refusal(
                    f"OneCycleLR ends after {part.total_steps} steps, and the run goes on. It "
                    "steps after each batch, so give it epochs= and "
                    "steps_per_epoch=math.ceil(len(train) / batch_size)."
                )


def _parts(scheduler: Any) -> list[Any]:
    inner = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for one in inner for part in _parts(one))]


def _unit(scheduler: Any, epochs: int) -> str:
    """What the scheduler counts, where its library or its horizon says so."""
    parts = _parts(scheduler)
    cyclic = lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR
    if any(isinstance(part, cyclic) or is_schedule(part) for part in parts):
        return "batch"
    if all(_counts_epochs(part, epochs) for part in parts):
        return "epoch"
    raise Refusal(
        f"The scheduler, a {type(scheduler).__name__}, could count batches or epochs. Say when "
        'your own loop steps it: scheduler_step="batch" or scheduler_step="epoch".'
    )


def _counts_epochs(scheduler: Any, epochs: int) -> bool:
    kinds = (
        lr_scheduler.ReduceLROnPlateau,
        lr_scheduler.ExponentialLR,
        lr_scheduler.ChainedScheduler,
    )
    found = [vars(scheduler)[name] for name in _HORIZONS if name in vars(scheduler)]
    horizons = [n for one in found for n in (one if hasattr(one, "__iter__") else [one])]
    return isinstance(scheduler, kinds) or (bool(found) and max(horizons, default=0) <= epochs)
