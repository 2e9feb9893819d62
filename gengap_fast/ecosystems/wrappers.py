"""What torch, Lightning Fabric, accelerate and tqdm put round a user's model or loader."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gengap_fast.common.naming import PARALLEL_WRAPPERS

# The children under which torch.compile and Fabric hold a model.
_INNER_MODELS = ("_orig_mod", "_forward_module")
# For each wrapper of data: its module, its class, and the attribute that holds what it wraps.
_DATA_WRAPPERS = (
    ("lightning.fabric.wrappers", "_FabricDataLoader", "_dataloader"),
    ("lightning_fabric.wrappers", "_FabricDataLoader", "_dataloader"),
    ("accelerate.data_loader", "DataLoaderAdapter", "base_dataloader"),
    ("tqdm.std", "tqdm", "iterable"),
)


def unwrapped_model(model: nn.Module) -> nn.Module:
    """The user's own module, with no compiling, autocast or exchange among ranks round it."""
    *_, inner = _layers(model)
    return inner


def ddp_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    return next((m for m in _layers(model) if isinstance(m, DistributedDataParallel)), None)


def unwrapped_data(data: Any) -> Any:
    for module, name, attribute in _DATA_WRAPPERS:
        if isinstance(data, getattr(sys.modules.get(module), name, ())):
            return unwrapped_data(getattr(data, attribute))
    return data


def turn_autocast_off(stack: contextlib.ExitStack, modules: list[nn.Module]) -> None:
    """Until `stack` ends. For mixed precision, accelerate turns it on inside `forward`."""
    for module in modules:
        if "_original_forward" in vars(module):
            stack.callback(setattr, module, "forward", module.forward)
            module.forward = module._original_forward  # type: ignore[assignment]


def accumulation_state() -> dict[str, Any]:
    """The state in which accelerate's loaders record their end, which ends an accumulation."""
    accelerate = sys.modules.get("accelerate.state")
    return accelerate.GradientState._shared_state if accelerate else {}


def _layers(model: nn.Module) -> Iterator[nn.Module]:
    inner: Any = model
    while inner is not None:
        yield (model := inner)
        names = ("module",) if isinstance(model, PARALLEL_WRAPPERS) else _INNER_MODELS
        inner = next((model._modules[name] for name in names if name in model._modules), None)
