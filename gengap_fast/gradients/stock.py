"""Chains of torch's own layers, whose examples are known to stay apart and in order."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from gengap_fast.gradients.batches import Batch

_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d
# In eval mode, each of these is a fixed function of one example.
_ALWAYS_APART = frozenset(
    getattr(nn, name)
    for name in """
    Sequential Identity Linear Conv1d Conv2d Conv3d Dropout Dropout1d Dropout2d ReLU ReLU6 LeakyReLU
    ELU GELU SiLU Softplus Sigmoid Tanh MaxPool1d MaxPool2d AvgPool1d AvgPool2d AdaptiveAvgPool2d
    """.split()  # noqa: SIM905
)


class StockChain:
    """Knows whether a model is an `nn.Sequential` of such layers, with nothing attached."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any] | None) -> None:
        modules = list(model.modules())
        is_hooked = nn.modules.module._has_any_global_hook()
        self._is_stock = (
            forward is None
            and not is_hooked
            and all(_is_stock(module) and not module.training for module in modules)
            and not _flattens_before_convolving(model)
        )
        # A layer takes an input with too few axes as one example, and would mix the batch.
        convolutions = (m for m in modules if isinstance(m, _CONVOLUTIONS))
        self._model = model
        self._convolution_axes = {len(m.kernel_size) + 2 for m in convolutions if self._is_stock}

    def vouches_for(self, batch: Batch) -> bool:
        """Whether every layer keeps the examples of `batch` apart, on its first axis."""
        x = batch.inputs
        return (
            self._is_stock
            and type(x) is Tensor
            and x.ndim >= 2
            and self._convolution_axes <= {x.ndim}
        )

    def widths(self, batch: Batch) -> list[int] | None:
        """How many values an example has, at the start and after each layer of a plain MLP."""
        if not self.vouches_for(batch):
            return None
        shape = batch.inputs.shape[1:]
        widths, is_flat = [shape.numel()], len(shape) == 1
        for _, module in self._model.named_modules(remove_duplicate=False):
            if isinstance(module, nn.Flatten):
                is_flat |= (module.start_dim, module.end_dim) == (1, -1)
            elif not isinstance(module, nn.Sequential):
                if (
                    not is_flat
                    or isinstance(module, _CONVOLUTIONS)
                    or "Pool" in type(module).__name__
                ):
                    return None
                widths.append(len(module.weight) if isinstance(module, nn.Linear) else widths[-1])
        return widths

    @property
    def convolves(self) -> bool:
        return bool(self._convolution_axes)


def never_writes_to_inputs(model: nn.Module) -> bool:
    """In any mode. False where that is not known."""
    return not nn.modules.module._has_any_global_hook() and all(
        _is_stock(module) and not getattr(module, "inplace", False) for module in model.modules()
    )


def _is_stock(module: nn.Module) -> bool:
    kind = type(module)
    if kind is nn.Flatten:
        is_apart = isinstance(module, nn.Flatten) and module.start_dim >= 1
    elif kind in _BATCH_NORMS:
        is_apart = module.running_mean is not None and module.running_var is not None
    else:
        is_apart = kind in _ALWAYS_APART
    if not is_apart:
        return False
    hooks = (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )
    # A library may replace a method on the module, or on its class.
    is_patched = any(
        callable(value)
        and callable(own := getattr(kind, name, None))
        and value != MethodType(own, module)
        for name, value in vars(module).items()
    )
    home = getattr(kind.forward, "__globals__", {}).get("__name__", "")
    return (
        not (any(hooks) or is_patched)
        and home.startswith("torch.nn.modules.")
        and all(p is None or type(p) is nn.Parameter for p in module._parameters.values())
    )


def _flattens_before_convolving(model: nn.Module) -> bool:
    kinds = [type(module) for _, module in model.named_modules(remove_duplicate=False)]
    later = kinds[kinds.index(nn.Flatten) :] if nn.Flatten in kinds else []
    return any(kind in _CONVOLUTIONS for kind in later)
