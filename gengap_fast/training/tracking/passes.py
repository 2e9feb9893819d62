"""Sees the forward passes of a model, also under `torch.compile`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.randomness import keeping_random_state
from gengap_fast.data.trees import tensors_in
from gengap_fast.gradients.model.protection import is_in_a_call
from gengap_fast.gradients.model.runner import Forward


class Pass(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    is_over: bool  # whether its backward pass may have run already


class Passes:
    """Hands `take` each outermost call of the model.

    A LightningModule often has no forward pass, so a part that holds all its parameters serves.
    """

    def __init__(self, model: nn.Module, take: Callable[[Pass], None]) -> None:
        self._take, self._modules = take, list(_holders(model))
        self._hook = _Hook(self)
        # Only a trainer's own module may go uncalled. Hooks inside would alter a compiled graph.
        self._is_a_trainers = hasattr(model, "training_step")
        hooked = self._modules if self._is_a_trainers else self._modules[:1]
        self._handles = [m.register_forward_hook(self._hook, with_kwargs=True) for m in hooked]
        self._depth = len(self._modules)  # of the outermost module that has been called
        self._is_paused = False

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()

    @property
    def network(self) -> nn.Module:
        return self._modules[self._depth % len(self._modules)]

    def flush(self) -> None:
        """Hands over the calls that compiled code has made."""
        calls, self._hook.calls = self._hook.calls, None
        found = []
        while calls is not None:
            calls, call = calls
            found.append(call)
        self._depth = min([self._depth, *(self._modules.index(call[0]) for call in found)])
        for call in reversed(found):
            self.see(Pass._make([*call, True]))

    def see(self, call: Pass) -> None:
        if self._is_paused or is_in_a_call():
            return
        depth = self._modules.index(call.module)
        if depth <= self._depth and (call.is_over or self._is_outermost(depth)):
            self._depth = depth
            self._take(call)

    def _is_outermost(self, depth: int) -> bool:
        """Under DDP, Lightning also reaches `training_step` by calling the module. That is none."""
        frame = inspect.currentframe() if self._is_a_trainers else None
        while (frame := frame and frame.f_back) and frame.f_code.co_name != "training_step":
            if frame.f_code.co_qualname == "_ForwardRedirection.__call__":
                return False
            is_call = frame.f_code.co_name == "_call_impl"
            if is_call and any(frame.f_locals["self"] is m for m in self._modules[:depth]):
                return False
        return True

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def replay(self, call: Pass, forward: Forward, inputs: Any) -> tuple[Any, list[Tensor]]:
        """What `forward` makes of the result of `call`, and the tensors that it passes in.

        The network does not run again.
        """
        given: list[Any] = []
        modules = [module for module in self._modules[0].modules() if module.training]
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.paused())
            stack.enter_context(keeping_random_state({t.device for t in tensors_in(inputs)}))
            for module in modules:
                stack.callback(vars(module).update, training=True)
                vars(module)["training"] = False
            # Not `forward`: the hooks of FSDP, and a compiled call, must not run either.
            fields = vars(call.module)
            stack.callback(fields.update, _compiled_call_impl=fields.get("_compiled_call_impl"))
            fields["_compiled_call_impl"] = lambda *a, **k: given.append((a, k)) or call.result  # type: ignore[func-returns-value]
            found = forward(self._modules[0], inputs)
        if len(given) != 1:
            raise Refusal("forward= does not call the model once, as the training does")
        return found, tensors_in(given)


class _Hook:
    def __init__(self, passes: Passes | None = None) -> None:
        self._passes = passes
        self.calls: Any = None

    def __reduce__(self) -> Any:
        # A copy of the model, or a saved one, is not tracked.
        return _Hook, ()

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if self._passes is None:
            return
        if not torch.compiler.is_compiling():
            self._passes.see(Pass(module, args, kwargs, result, is_over=False))
        elif module.training and torch.is_grad_enabled():
            # No more than this, which breaks no graph. A list would compile again as it grew.
            self.calls = self.calls, (module, args, kwargs, result)


def _holders(model: nn.Module) -> Iterator[nn.Module]:
    count = len(list(model.parameters()))
    inner: nn.Module | None = model
    while inner is not None:
        yield (model := inner)
        inner = next((m for m in model.children() if len(list(m.parameters())) == count), None)
