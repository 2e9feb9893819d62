"""Lets a probe use a model in mid-step, and undoes whatever it did to it."""

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gengap_fast.gradients.model.state import keep_entries, restore_buffers, use_plain_torch
from gengap_fast.weights.shards import fsdp_modules, is_sharded, local_part, reshard


@contextlib.contextmanager
def isolated(model: nn.Module) -> Iterator[None]:
    """Eval mode. Copies go to the host, as a GPU is at its fullest when the gradients exist."""
    modules = list(model.modules())
    reshard(modules)
    parameters = list(model.parameters())
    with contextlib.ExitStack() as stack:
        use_plain_torch(stack, modules, {parameter.device for parameter in parameters})
        # Its own train() may merge an adapter into a frozen weight.
        merging = (module for module in modules if type(module).train is not nn.Module.train)
        merged_into = {id(p) for module in merging for p in module.parameters(recurse=False)}
        for parameter in parameters:
            gradient = parameter.grad
            stack.callback(setattr, parameter, "grad", gradient)
            stack.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            if gradient is not None and gradient.layout != torch.strided:
                parameter.grad = gradient.clone()
            elif gradient is not None:
                _keep(stack, gradient)
            _keep(stack, parameter, values=parameter.requires_grad or id(parameter) in merged_into)
        for buffer in model.buffers():
            _keep(stack, buffer)
        for module in modules:
            stack.callback(restore_buffers, module, dict(module._buffers.items()))
            stack.callback(vars(module).update, dict(vars(module)))
            if hasattr(module, "training"):
                stack.callback(setattr, module, "training", module.training)
            for name, hooks in vars(module).items():
                if "_hooks" in name and isinstance(hooks, dict):
                    keep_entries(stack, hooks)
            if isinstance(module, nn.parallel.DistributedDataParallel):
                # DDP's own forward talks to the other ranks, where the probe may have failed.
                stack.callback(vars(module).pop, "forward", None)
                vars(module)["forward"] = module.module
        # Its loaders note there that they have ended, which would cut accumulation short.
        accelerate = sys.modules.get("accelerate.state")
        if accelerate and (shared := accelerate.GradientState._shared_state):
            keep_entries(stack, shared)
        stack.enter_context(_leaving_fsdp_idle(modules))
        model.eval()
        yield


@contextlib.contextmanager
def _leaving_fsdp_idle(modules: list[nn.Module]) -> Iterator[None]:
    """A pass that stops halfway would leave FSDP2 with old weights for the next step."""
    sharded = fsdp_modules(modules)
    for module in sharded:
        # All that older versions of torch offer.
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


def _keep(stack: contextlib.ExitStack, tensor: Tensor, *, values: bool = True) -> None:
    # Through `.data`, so that a graph which is still needed sees no change in place.
    data = local_part(tensor).data
    if type(data) is not Tensor or data.layout != torch.strided or data.is_meta:
        return
    if not is_sharded(tensor):
        stack.callback(_restore_memory, tensor, data)
    if values:
        stack.callback(_restore_values, data, data.to("cpu", copy=True))


def _restore_memory(tensor: Tensor, data: Tensor) -> None:
    if tensor.data_ptr() != data.data_ptr():
        tensor.data = data


def _restore_values(data: Tensor, copy: Tensor) -> None:
    if not torch.equal(data.cpu(), copy):
        data.copy_(copy)
