"""Finds the weights that torch's own tools keep in parts: pruned, normed or parametrized."""

import re

from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from gengap_fast.weights.deferred import Form
from gengap_fast.weights.parts import forms
from gengap_fast.weights.parts.wholes import Joining

HINTS = ("_orig", "_g ", "parametrizations.")
# The older tools add suffixes to a name, and a hook to the module. They come innermost first.
_HOOKED: list[tuple[type, Form, dict[str, str]]] = [
    (BasePruningMethod, forms.pruned, {"weight": "_orig", "mask": "_mask"}),
    (SpectralNorm, forms.spectral_normed, {"weight": "_orig", "u": "_u", "v": "_v"}),
    (WeightNorm, forms.weight_normed, {"g": "_g", "v": "_v"}),
]
_PARAMETRIZED = re.compile(r"((?:.*\.)?)parametrizations\.([^.]+)\.original0?")


def join_reparametrized(joining: Joining) -> None:
    for hook, form, suffixes in _HOOKED:
        first = next(iter(suffixes.values()))
        for name in [name.removesuffix(first) for name in joining.weights if name.endswith(first)]:
            names = {role: name + suffix for role, suffix in suffixes.items()}
            if name in joining.weights or not all(n in joining.weights for n in names.values()):
                continue
            fits = _fit(form, {role: joining.tensor(part) for role, part in names.items()})
            if fits and _may_be_hooked(joining, name, hook):
                joining.join(name, form, names, bool(joining.modules))

    found = filter(None, map(_PARAMETRIZED.fullmatch, joining.weights))
    homes = {f"{m[1]}parametrizations.{m[2]}.": m[1] + m[2] for m in found}
    for home, paths in sorted(joining.under(set(homes)).items(), reverse=True):
        paths = [path for path in paths if home + path in joining.weights]
        module = joining.modules.get(home)
        form, roles = _parametrization(joining, home, paths, module)
        names = {role: home + path for role, path in roles.items()}
        joining.join(homes[home], form, names, isinstance(module, ParametrizationList))


def _may_be_hooked(joining: Joining, name: str, hook: type) -> bool:
    """Whether `name` may really be under `hook`: "w_g" and "w_v" could be a gate and a value."""
    prefix, dot, own = name.rpartition(".")
    module = joining.modules.get(prefix + dot)
    if module is not None and any(isinstance(h, hook) for h in module._forward_pre_hooks.values()):
        return True
    return "weight" in own or (module is None and hook is not WeightNorm)


def _fit(form: Form, parts: dict[str, Tensor]) -> bool:
    if form is forms.pruned:
        return parts["weight"].shape == parts["mask"].shape
    if form is forms.weight_normed:
        return parts["v"].ndim > 0 and forms.is_gain_of(parts["g"], parts["v"])
    weight, u, v = parts.values()
    return u.ndim == v.ndim == 1 and len(u) in weight.shape and len(u) * len(v) == weight.numel()


def _parametrization(
    joining: Joining, home: str, paths: list[str], module: nn.Module | None
) -> tuple[Form, dict[str, str]]:
    """The formula, and for each of its roles the part's path."""
    steps = list(module) if isinstance(module, ParametrizationList) else None
    known: list[tuple[type, Form, dict[str, str]]] = [
        (parametrizations._WeightNorm, forms.weight_normed, {"g": "original0", "v": "original1"}),
        (
            parametrizations._SpectralNorm,
            forms.spectral_normed,
            {"weight": "original", "u": "0._u", "v": "0._v"},
        ),
    ]
    for kind, form, roles in known:
        may_be = steps is None or list(map(type, steps)) == [kind]
        has_paths = may_be and set(paths) == set(roles.values())
        if has_paths and _fit(form, {r: joining.tensor(home + path) for r, path in roles.items()}):
            return form, roles
    roles = {path: path for path in paths}
    if isinstance(module, ParametrizationList):
        keeps_shape = module.is_tensor and not module.unsafe
        shape = tuple(joining.tensor(f"{home}original").shape) if keeps_shape else None
        return forms.OnCopy(module, tuple(roles.items()), _evaluate, shape), roles
    reason = (
        f"{home[:-1]!r} of {joining.label} is a parametrization, whose formula a state dict does "
        "not hold. Pass the module on one side, or choose stored parts with layers=."
    )
    return forms.Refusal(reason), roles


def _evaluate(parametrization: nn.Module) -> Tensor:
    weight: Tensor = parametrization()
    return weight
