"""Finds the optimizers that really step, inside whatever wraps them."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gengap_fast.common.messages import Refusal


def stepping_optimizers(optimizers: Any) -> list[Optimizer]:
    given = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    if not given:
        raise Refusal("optimizer is an empty list. Pass an optimizer, or a list of them.")
    return list({id(inner): inner for inner in map(_unwrapped, given)}.values())


def held_parameters(optimizers: Iterable[Optimizer]) -> dict[int, Tensor]:
    """The optimizers' parameters by id, as `==` on tensors compares values."""
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return {id(parameter): parameter for group in groups for parameter in group["params"]}


def refuse_deepspeed(value: object) -> None:
    if any(kind.__module__.startswith("deepspeed.") for kind in type(value).__mro__):
        raise Refusal(
            f"{type(value).__name__} is DeepSpeed's, which keeps its gradients to itself and is "
            "not supported. Use DDP or FSDP2 (fully_shard)."
        )


def _unwrapped(optimizer: Any) -> Optimizer:
    refuse_deepspeed(optimizer)
    attributes = getattr(optimizer, "__dict__", {})
    for value in attributes.values():
        if hasattr(type(value), "step"):
            refuse_deepspeed(value)
    inner = {id(value): value for value in attributes.values() if isinstance(value, Optimizer)}
    # Wrappers subclass Optimizer without its constructor, so their `step` runs no hooks.
    runs_hooks = "_optimizer_step_pre_hooks" in attributes and hasattr(
        getattr(type(optimizer), "step", None), "hooked"
    )
    if hasattr(optimizer, "param_groups") and len(inner) == 1:
        (only,) = inner.values()
        # ZeroRedundancyOptimizer's inner one has only this rank's share of the parameters.
        whole = held_parameters([only]).keys() == held_parameters([optimizer]).keys()
        if whole or not runs_hooks:
            return _unwrapped(only)
    if not runs_hooks:
        raise Refusal(
            "optimizer must be a torch.optim.Optimizer whose step runs its hooks, or a list of "
            f"them, not a {type(optimizer).__name__}. If it wraps optimizers, pass those."
        )
    found: Optimizer = optimizer
    return found
