"""Chooses the parameters to differentiate."""

from torch import nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import Selection, Selector, walk_modules
from gengap_fast.common.tensors import FLOATS, require_own_values, require_values


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")


def parameter_names(model: nn.Module) -> set[str]:
    require_module(model)
    return {plain + name for plain, _, own in walk_modules(model) for name in own._parameters}


def choose_parameters(model: nn.Module, selector: Selector | None) -> dict[str, nn.Parameter]:
    """The parameters that `selector` picks, by unwrapped name. Shared ones use their first."""
    require_module(model)
    selection = None if selector is None else Selection(selector, "params")
    first_names: dict[nn.Parameter, str] = {}
    chosen: set[nn.Parameter] = set()
    for plain, raw, module in walk_modules(model):
        for own_name, parameter in module._parameters.items():
            if parameter is None:
                continue
            name = plain + own_name
            require_values(name, parameter)
            first_names.setdefault(parameter, name)
            if selection is None:
                wanted = parameter.requires_grad
            else:
                wanted = selection.chooses(name, [raw + own_name], parameter)
            if wanted:
                _require_differentiable(name, parameter)
                chosen.add(parameter)
    if selection is not None:
        selection.require_matches(first_names.values())
    if not chosen:
        raise Refusal(
            f"The model has no parameter that requires a gradient. {_way_to_choose(model)}"
        )
    return {name: parameter for parameter, name in first_names.items() if parameter in chosen}


def _way_to_choose(model: nn.Module) -> str:
    """Advice on `params=` for a frozen model, which names the peft adapter if there is one.

    peft freezes an adapter as it loads it, and '*' would choose the whole base too.
    """
    held = {
        name
        for module in model.modules()
        for name in getattr(type(module), "adapter_layer_names", ())
    }
    parts = {part for name in parameter_names(model) for part in name.split(".")}
    found = parts & {*held, "prompt_encoder"}
    patterns = sorted({"*lora_*" if name.startswith("lora_") else f"*{name}*" for name in found})
    if not patterns:
        return "Choose frozen ones with params=, such as params='*'."
    return (
        f"Choose its adapter with params={patterns if patterns[1:] else patterns[0]!r}, or load "
        "that with is_trainable=True."
    )


def _require_differentiable(name: str, parameter: nn.Parameter) -> None:
    require_own_values(name, parameter)
    if parameter.dtype not in FLOATS:
        raise Refusal(
            f"The parameter {name!r} is {parameter.dtype}, not real floating-point. "
            "Leave it out with params=."
        )
    if parameter.is_inference():
        raise Refusal(
            f"The parameter {name!r} was made under torch.inference_mode(), so torch cannot "
            "differentiate it. Build and load the model outside that block."
        )
