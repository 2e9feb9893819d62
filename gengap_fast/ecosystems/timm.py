"""The schedulers of timm, which are told the number of each batch and each epoch that has ended."""

from typing import Any


def is_counting_scheduler(scheduler: Any) -> bool:
    """Its plateau scheduler, which holds one of torch's, needs a metric too."""
    return hasattr(scheduler, "step_update") and not hasattr(scheduler, "lr_scheduler")


def step(scheduler: Any, unit: str, count: int) -> None:
    (scheduler.step if unit == "epoch" else scheduler.step_update)(count)
