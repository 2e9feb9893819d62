"""Lets a probe use a model in mid-step, and undoes whatever it did to it."""

import contextlib
from collections.abc import Iterator

from torch import nn

from gengap_fast.ecosystems.wrappers import accumulation_state
from gengap_fast.gradients.model.protection import keep_entries, protected
from gengap_fast.gradients.model.state import use_plain_torch
from gengap_fast.weights.shards import fsdp_modules, reshard


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Holds the model in eval mode, hidden from DDP and accelerate, and then restores it."""
    modules = list(model.modules())
    reshard(modules)
    with contextlib.ExitStack() as stack:
        use_plain_torch(stack, modules, {parameter.device for parameter in model.parameters()})
        guard = stack.enter_context(protected(model, from_anything=True))
        for module in modules:
            if isinstance(module, nn.parallel.DistributedDataParallel):
                # DDP's own forward talks to the other ranks, where the probe may have failed.
                stack.callback(vars(module).pop, "forward", None)
                vars(module)["forward"] = module.module
        if shared := accumulation_state():
            keep_entries(stack, shared)
        stack.enter_context(_leaving_fsdp_idle(modules))
        with guard:
            model.eval()
            yield


@contextlib.contextmanager
def _leaving_fsdp_idle(modules: list[nn.Module]) -> Iterator[None]:
    """Resets and reshards FSDP2 on exit, as a half-done pass would leave it stale weights."""
    sharded = fsdp_modules(modules)
    for module in sharded:
        # FSDP's hooks must run after an error too. Older torch has no other way to reset.
        for key, hook in module._forward_hooks.items():
            if getattr(hook, "__module__", "").startswith("torch.distributed.fsdp"):
                module._forward_hooks_always_called[key] = True
    try:
        yield
    except BaseException:
        for module in sharded:
            if hasattr(module, "reset_iter_state") and module._get_fsdp_state()._is_root:
                module.reset_iter_state()
        raise
    finally:
        reshard(modules)
