"""The one way in which a model is put back as it was: for metrics, probes and experiments."""

import contextlib
import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gengap_fast.common.lazy import Lazy
from gengap_fast.weights.shards import is_sharded, local_part

MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
# The lock that serializes calls, as each changes a model's flags, and the process's precision and
# random state.
TURN = threading.RLock()

# These write to their first argument, or hand its memory to what cannot be watched.
_WRITERS = frozenset(["__setitem__", "numpy", "__array__", "__dlpack__"])
# With these keywords, a function of torch's writes to the arguments at these places.
_SWITCHES = {"inplace": slice(1), "max_norm": slice(1, 2), "training": slice(1, 3)}


def is_in_a_call() -> bool:
    """Whether this thread is inside one of the library's calls, whose passes are no training."""
    return bool(TURN._is_owned())  # type: ignore[attr-defined]


class WriteGuard(TorchFunctionMode):
    """Copies a weight just before it is first written, so that the others cost no memory."""

    def __init__(self, to_host: bool) -> None:
        super().__init__()
        self._device = "cpu" if to_host else None
        self._aliases: list[tuple[Tensor, Tensor]] = []
        self._unwritten: dict[int, list[Tensor]] = {}
        self._copies: list[tuple[Tensor, Tensor]] = []

    def watch(self, tensor: Tensor, copy_now: bool) -> None:
        # Through `.data`, so that a graph which is still needed sees no change in place.
        data = local_part(tensor).data
        if type(data) is not Tensor or data.layout != torch.strided or data.is_meta:
            return
        if not is_sharded(tensor):
            self._aliases.append((tensor, data))
        if copy_now:
            self._copies.append((data, data.to(self._device, copy=True)))
        else:
            self._unwritten.setdefault(memory_of(data), []).append(data)

    def restore(self) -> None:
        for tensor, data in self._aliases:
            if tensor.data_ptr() != data.data_ptr() or tensor.shape != data.shape:
                tensor.data = data
        for data, copy in self._copies:
            if not torch.equal(data.to(copy.device), copy):
                data.copy_(copy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if writes(func):
            self._before_writing(args[:1] or list((kwargs or {}).values())[:1])
        for key, value in (kwargs or {}).items():
            if key == "out" or (key in _SWITCHES and value):
                self._before_writing([value] if key == "out" else args[_SWITCHES[key]])
        return func(*args, **(kwargs or {}))

    def _before_writing(self, targets: Any) -> None:
        for target in targets:
            if isinstance(target, list | tuple):
                self._before_writing(target)
            elif isinstance(target, Tensor):
                for data in self._unwritten.pop(memory_of(local_part(target)), ()):
                    self._copies.append((data, data.to(self._device, copy=True)))


@functools.lru_cache(4096)
def writes(func: Any) -> bool:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_in_place or name in _WRITERS


def memory_of(tensor: Tensor) -> int:
    """An id of the storage, shared by a parameter, its `.data` and views. 0 if there is none."""
    if isinstance(tensor, Lazy):
        return id(tensor.source)
    return tensor.untyped_storage()._cdata if torch._C._has_storage(tensor) else 0


@contextlib.contextmanager
def protected(model: nn.Module, *, from_anything: bool = False) -> Iterator[WriteGuard]:
    """Restores the model, also after an error. Whatever runs it must do so under the guard.

    A user's probe may do more than run it, as by training it. So `from_anything` also keeps the
    attributes, hooks and gradients, with copies on the host: a GPU is at its fullest in mid-step.
    """
    guard = WriteGuard(to_host=from_anything)
    with contextlib.ExitStack() as stack:
        stack.callback(guard.restore)
        # Wrappers are restored first, as Fabric's passes its flag on to the model inside.
        for module in reversed(list(model.modules())):
            _keep_module(stack, module, from_anything)
            for buffer in module._buffers.values():
                if buffer is not None:
                    guard.watch(buffer, copy_now=True)
        scripted = (m for m in model.modules() if isinstance(m, torch.jit.ScriptModule))
        unseen = {id(parameter) for module in scripted for parameter in module.parameters()}
        flags = [(p, p.requires_grad, p.grad) for p in model.parameters()]
        stack.callback(_restore_flags, flags)
        for parameter, is_trained, gradient in flags:
            guard.watch(parameter, id(parameter) in unseen or (from_anything and is_trained))
            if gradient is not None and from_anything and gradient.layout == torch.strided:
                guard.watch(gradient, copy_now=True)
            elif gradient is not None:
                parameter.grad = gradient.clone() if from_anything else None
        yield guard


def _keep_module(stack: contextlib.ExitStack, module: nn.Module, from_anything: bool) -> None:
    held = [(holder, dict(holder.items())) for holder in (module._buffers, module._parameters)]
    stack.callback(_restore_members, module, getattr(module, "training", None), held)
    # A module that overrides train() may set any attribute there, or start a cache.
    if from_anything or type(module).train is not nn.Module.train:
        stack.callback(vars(module).update, dict(vars(module)))
        for name, value in vars(module).items():
            is_own = type(value) is dict and name not in MODULE_ATTRIBUTES
            is_hooks = from_anything and "_hooks" in name and isinstance(value, dict)
            if is_hooks or (is_own and type(module).train is not nn.Module.train):
                keep_entries(stack, value)


def keep_entries(stack: contextlib.ExitStack, entries: dict[Any, Any]) -> None:
    stack.callback(entries.update, dict(entries))
    stack.callback(entries.clear)


def hide_hooks(stack: contextlib.ExitStack, modules: Iterable[nn.Module], package: str) -> None:
    """Takes off the forward hooks that `package` has made, until `stack` ends."""
    for module in modules:
        for hooks in module._forward_pre_hooks, module._forward_hooks:
            if keys := [key for key, hook in hooks.items() if is_from(hook, package)]:
                keep_entries(stack, hooks)
                for key in keys:
                    del hooks[key]


def is_from(hook: Any, package: str) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(package)


def _restore_members(module: nn.Module, training: bool | None, held: list[tuple[Any, Any]]) -> None:
    if training is not None and module.training != training:
        module.training = training
    for holder, members in held:
        for name, member in members.items():
            if name not in holder or holder[name] is not member:
                holder[name] = member


def _restore_flags(flags: list[tuple[nn.Parameter, bool, Tensor | None]]) -> None:
    for parameter, requires_grad, gradient in flags:
        parameter.requires_grad = requires_grad
        if parameter.grad is not gradient:
            parameter.grad = gradient
