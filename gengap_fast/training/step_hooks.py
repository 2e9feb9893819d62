"""Finds the moment in each optimizer step when the gradient is final and the weights are old."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from gengap_fast.common.messages import Refusal

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_HOOK_RUNNER = Optimizer.profile_hook_step(lambda: None).__code__


class StepHooks:
    """Calls `read(optimizer, scale)` at that moment, and `finish` with its result after the step.

    `scale` is what the gradients are still multiplied by. A step that is skipped or that raises
    is not finished. One whose closure was never called is finished with None.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        read: Callable[[Optimizer, float], Any],
        finish: Callable[[Any], None],
    ) -> None:
        self._optimizer = optimizer
        self._read = read
        self._finish = finish
        self._result: Any = None
        self._overflowed = False
        # A compiled step must call the hooks as they are, and not trace them.
        self._pre_hook = torch.compiler.disable(self._before_step)
        self._take_reading = torch.compiler.disable(self._read_unless_skipped)
        self._handles = [
            optimizer.register_step_pre_hook(self._pre_hook),
            optimizer.register_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        if _is_inner_step(optimizer):
            return None
        self._result, self._overflowed = None, False
        hooks = optimizer._optimizer_step_pre_hooks
        last_id, last = next(reversed(hooks.items()))
        if last is self._pre_hook:
            return self._prepare(args, kwargs)

        # A hook that was added later may still change the gradient, so go after it.
        def after_last(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments:
            hooks[last_id] = last
            return self._prepare(*(last(optimizer, args, kwargs) or (args, kwargs)))

        hooks[last_id] = torch.compiler.disable(after_last)
        return None

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs.get("grad_scaler") is not None:
            raise Refusal(
                f"{type(self._optimizer).__name__} takes the GradScaler itself, which hides "
                "whether its gradients are scaled. Use one of torch's fused optimizers."
            )
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._reading_after(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._reading_after(args[1]), *args[2:]), kwargs
        self._take_reading()
        return args, kwargs

    def _reading_after(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a closure to take the reading after its first call.

        Later calls, as in a line search, are at weights that have moved.
        """
        first = True

        def closure_then_read(*args: Any, **kwargs: Any) -> Any:
            nonlocal first
            loss = closure(*args, **kwargs)
            if first:
                first = False
                self._take_reading()
            return loss

        return closure_then_read

    def _read_unless_skipped(self) -> None:
        # GradScaler leaves it to a fused optimizer to unscale, and to skip the step.
        self._overflowed = bool(getattr(self._optimizer, "found_inf", None))
        if not self._overflowed:
            scale = getattr(self._optimizer, "grad_scale", None)
            is_scaled = scale is not None and hasattr(self._optimizer, "found_inf")
            self._result = self._read(self._optimizer, float(scale or 1) if is_scaled else 1.0)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if not self._overflowed and not _is_inner_step(optimizer):
            result, self._result = self._result, None
            self._finish(result)


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Whether this is a parent class's `step`, called by a subclass's. Both run the hooks.

    The stack tells. A count of entries would stay wrong after a step that raised.
    """
    runners, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        if code.co_name == _HOOK_RUNNER.co_name and code.co_filename == _HOOK_RUNNER.co_filename:
            runners.append(frame)
    return any(runner.f_locals.get("self") is optimizer for runner in runners[1:])
