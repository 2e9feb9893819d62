"""Chooses the parameters to differentiate."""

from torch import nn

from gengap_fast.common.messages import Refusal
from gengap_fast.common.naming import Selection, Selector, walk_modules
from gengap_fast.common.tensors import FLOATS, require_own_values, require_values
from gengap_fast.ecosystems.peft import advice_on_params
from gengap_fast.weights.shards import is_sharded


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise Refusal(f"model must be a torch.nn.Module, not a {type(model).__name__}.")


def parameter_names(model: nn.Module) -> set[str]:
    require_module(model)
    return {
        plain + name for plain, _, own in walk_modules(model) for name, _ in own._parameters.items()
    }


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
        advice = advice_on_params(model) or "Choose frozen ones with params=, such as params='*'."
        raise Refusal(f"The model has no parameter that requires a gradient. {advice}")
    return {name: parameter for parameter, name in first_names.items() if parameter in chosen}


def _require_differentiable(name: str, parameter: nn.Parameter) -> None:
    if is_sharded(parameter):
        raise Refusal(f"{name!r} is sharded, and this call needs a whole model. Load one.")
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
