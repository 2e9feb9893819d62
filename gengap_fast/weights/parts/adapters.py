"""Finds the weights that an adapter changes, in peft's modules, state dicts and folders."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.ecosystems import peft
from gengap_fast.ecosystems.peft import AdapterConfig
from gengap_fast.weights.deferred import Form
from gengap_fast.weights.parts import forms
from gengap_fast.weights.parts.wholes import Joining, Part, Whole, stored_names

WAY_OUT = (
    "Pass the merged model (merge_and_unload), or choose the adapter's own tensors with "
    "layers=, as '*lora_*' does for LoRA."
)
_PASS_MORE = (
    "Pass the folder that save_pretrained wrote in its place or, on another side, a peft model "
    "with that adapter and no other."
)


def join_adapters(joining: Joining, config: AdapterConfig | None) -> None:
    _join_saved_copies(joining)
    prefixes = {
        prefix for prefix, module in joining.modules.items() if peft.is_adapter_layer(module)
    }
    prefixes |= {match[1] for match in map(peft.ADAPTER_TENSOR.match, joining.weights) if match}
    if not joining.modules:
        bases = {name.rpartition("base_layer.")[0] for name in joining.weights if "base_l" in name}
        named = map(peft.DEFAULT_ADAPTERS_TENSOR.fullmatch, joining.weights)
        prefixes |= bases.intersection(match[1] for match in named if match)
    # An adapted layer may be the base of another, so the innermost go first.
    for depth in sorted({prefix.count(".") for prefix in prefixes}, reverse=True):
        level = {prefix for prefix in prefixes if prefix.count(".") == depth}
        for prefix, paths in joining.under(level).items():
            _AdaptedLayer(joining, prefix, paths, config).join()


def _join_saved_copies(joining: Joining) -> None:
    """Joins peft's `modules_to_save`: trained copies of a head, kept beside the original."""
    copies: dict[tuple[str, str], dict[str, Part]] = {}
    for match in filter(None, map(peft.SAVED_COPY.fullmatch, list(joining.weights))):
        copies.setdefault((match[1], match[3]), {})[match[2]] = joining.weights.pop(match[0])
    for (prefix, path), by_adapter in copies.items():
        original = joining.weights.pop(f"{prefix}original_module.{path}", None)
        wrapper: Any = joining.modules.get(prefix)
        is_disabled = wrapper is not None and wrapper.disable_adapters
        active = list(by_adapter) if wrapper is None else wrapper.active_adapters[:1]
        used = [by_adapter[name] for name in active if name in by_adapter and not is_disabled]
        used = used or [original or next(iter(by_adapter.values()))]
        form: Form = forms.as_stored
        if len(used) > 1:
            form = forms.Refusal(_several_adapters(prefix, joining.label, list(by_adapter)))
        others = [part for part in (*by_adapter.values(), original) if part and part not in used]
        joining.weights[prefix + path] = Whole(
            form,
            {str(index): part for index, part in enumerate(used)},
            tuple(name for part in others for name in stored_names(part)),
            is_certain=wrapper is not None and not is_disabled,
            base=original,
        )


def _several_adapters(prefix: str, label: str, names: list[str]) -> str:
    return (
        f"{prefix[:-1]!r} of {label} has the adapters {listed(names)}, and a state dict does not "
        "say which are active. Pass the module on another side, or one adapter's folder instead."
    )


class _AdaptedLayer:
    def __init__(
        self, joining: Joining, prefix: str, paths: list[str], config: AdapterConfig | None
    ) -> None:
        self._joining, self._prefix, self._config = joining, prefix, config
        module = joining.modules.get(prefix)
        self._module: Any = module if peft.is_adapter_layer(module) else None
        # Outside peft, an adapter may lie beside the weight itself.
        self._bases = {
            path.removeprefix("base_layer."): path
            for path in paths
            if path.startswith("base_layer.") or path in ("weight", "bias")
        }
        self._own = [path for path in paths if path not in self._bases.values()]
        is_attention = any(name.startswith("out_proj.") for name in self._bases)
        self._target = "in_proj_weight" if is_attention else "weight"

    def join(self) -> None:
        wholes = {name: self._renamed(name) for name in self._bases}
        wholes |= self._by_module() if self._module is not None else self._by_names()
        weights = self._joining.weights
        own = [name for path in self._own for name in stored_names(weights[self._prefix + path])]
        used = {name for whole in wholes.values() for name in whole.used()}
        if wholes:
            first = max(wholes, key=lambda name: (wholes[name].is_certain, name == self._target))
            idle = tuple(name for name in own if name not in used)
            wholes[first] = replace(wholes[first], idle=wholes[first].idle + idle)
        for path in (*self._own, *self._bases.values()):
            del weights[self._prefix + path]
        outer = self._prefix.removesuffix("token_adapter.")
        weights.update({outer + name: whole for name, whole in wholes.items()})

    def _by_module(self) -> dict[str, Whole]:
        module = self._module
        if module.merged:
            fault = "its adapter is merged into it. Call unmerge_adapter() first."
            return {n: replace(self._renamed(n), base_fault=fault) for n in self._bases}
        held = {name for path in self._own for name in path.split(".")}
        active = [name for name in module.active_adapters if name in held]
        if module.disable_adapters or not active:
            return {}
        if any(self._is_grouped(one) for name, one in self._paths().items() if name in active):
            return self._grouped()
        factors = self._factors().get(active[0])
        # Other kinds of adapter derive from LoRA's classes, and may store the same parts.
        is_lora = type(module).__module__.startswith("peft.tuners.lora.")
        if is_lora and factors and len(active) == 1 and not hasattr(module, "parameter_name"):
            variant = type(module.lora_variant.get(active[0])).__name__
            if variant.startswith(("None", "Dora")):
                is_transposed = bool(getattr(module, "fan_in_fan_out", False))
                scaling, rank = module.scaling[active[0]], module.r[active[0]]
                wholes = self._low_rank(factors, float(scaling), is_transposed)
                rivals = {s for name, s in module.scaling.items() if module.r[name] == rank}
                return {n: replace(w, has_rivals=len(rivals) > 1) for n, w in wholes.items()}
        inactive = held.intersection(module._all_available_adapter_names()).difference(active)
        own = {path: path for path in self._own if inactive.isdisjoint(path.split("."))}
        base = module.get_base_layer()
        changed = [name for name in self._bases if "." not in name and name not in base._buffers]
        if hasattr(module, "parameter_name"):
            changed = [module.parameter_name]
        elif peft.TOKENS in held:
            changed = ["weight"]
        if not changed or not all(name in base._parameters for name in changed):
            return self._refused()
        return {name: self._merged_by_peft(name, own) for name in changed}

    def _by_names(self) -> dict[str, Whole]:
        factors, label = self._factors(), self._joining.label
        if self._own and all(path.startswith(peft.TOKENS) for path in self._own):
            return self._trained_tokens()
        if any(map(self._is_grouped, self._paths().values())):
            return self._grouped()
        is_lora = bool(factors) and all(map(peft.LORA_PART.fullmatch, self._own))
        if self._joining.modules or not is_lora or (self._config and self._config.other_kind):
            return self._refused()
        if len(factors) > 1:
            return self._refused(_several_adapters(self._prefix, label, list(factors)))
        (only,) = factors.values()
        if self._config is None:
            return self._low_rank(only, None, False)
        scaling = self._config.scaling(self._prefix[:-1], len(self._tensor(only.paths["A"])))
        return self._low_rank(only, scaling, self._config.is_transposed)

    def _trained_tokens(self) -> dict[str, Whole]:
        layer = self._prefix.removesuffix("token_adapter.")[:-1]
        if self._config is None:
            return self._refused(
                f"{layer!r} of {self._joining.label} has trained tokens, and a state dict does not "
                f"say which. {_PASS_MORE}"
            )
        if self._config.other_kind:
            return self._refused()
        form = forms.ReplacedRows(self._config.tokens(layer))
        return {"weight": self._whole("weight", form, {"rows": self._own[0]}, True)}

    def _grouped(self) -> dict[str, Whole]:
        return self._refused(
            f"{self._prefix[:-1]!r} of {self._joining.label} has LoRA on a grouped convolution, "
            "which mixes the groups, and so makes no weight of that layer's shape. Leave it out "
            "with layers=, or choose the factors with layers='*lora_*'."
        )

    def _is_grouped(self, factors: "_Factors") -> bool:
        if not {"A", "B"} <= factors.paths.keys():
            return False
        a, b = (self._tensor(factors.paths[role]) for role in "AB")
        return a.ndim == b.ndim > 2 and len(a) > b.shape[1]

    def _factors(self) -> dict[str, "_Factors"]:
        return {name: one for name, one in self._paths().items() if self._multiply(one.paths)}

    def _paths(self) -> dict[str, "_Factors"]:
        """The LoRA factors by adapter name, which is "" in a saved folder."""
        found: dict[str, _Factors] = {}
        for match in filter(None, map(peft.LORA_PART.fullmatch, self._own)):
            factors = found.setdefault(match["adapter"] or "", _Factors({}))
            factors.paths["bias" if match["last"] == ".bias" else match["role"]] = match[0]
            factors.is_embedding |= bool(match["embedding"])
        return found

    def _multiply(self, paths: Mapping[str, str]) -> bool:
        if not {"A", "B"} <= paths.keys():
            return False
        a, b = self._tensor(paths["A"]), self._tensor(paths["B"])
        return a.ndim == b.ndim >= 2 and len(a) == b.shape[1] == b.shape[1:].numel() > 0

    def _low_rank(
        self, factors: "_Factors", scaling: float | None, is_transposed: bool
    ) -> dict[str, Whole]:
        paths = dict(factors.paths)
        bias = paths.pop("bias", None)
        form: Form = forms.Refusal(
            f"{self._prefix[:-1]!r} of {self._joining.label} has a LoRA adapter, whose scaling a "
            f"state dict does not hold. {_PASS_MORE} For the factors alone, choose "
            "layers='*lora_*'."
        )
        if scaling is not None:
            form = forms.LowRank(
                scaling, is_transposed and not factors.is_embedding, factors.is_embedding
            )
        wholes = {self._target: self._whole(self._target, form, paths, scaling is not None)}
        if bias is not None:
            form = form if scaling is None else forms.AddedBias(scaling)
            wholes["bias"] = self._whole("bias", form, {"bias": bias}, scaling is not None)
        return wholes

    def _merged_by_peft(self, name: str, own: Mapping[str, str]) -> Whole:
        module, depth = self._module, 1
        while "base_layer" in (module := module.base_layer)._modules:
            depth += 1
        paths = {"base": "base_layer." * depth + name, **own}
        make = functools.partial(_merge, name, self._cannot_merge())
        shape = tuple(self._tensor(self._bases[name]).shape)
        # A head that is tied to an embedding with trainable tokens is that same weight.
        owner = next(iter(getattr(self._module, "_tied_adapter", ())), self._module)
        form = forms.OnCopy(owner, tuple(paths.items()), make, shape)
        return self._whole(name, form, own, True)

    def _refused(self, reason: str = "") -> dict[str, Whole]:
        form = forms.Refusal(reason or f"{self._cannot_merge()}. {WAY_OUT}")
        # Stacked experts have other names than "weight".
        names = [n for n in self._bases if "." not in n and "bias" not in n] or [self._target]
        return {name: self._whole(name, form, {p: p for p in self._own}, False) for name in names}

    def _cannot_merge(self) -> str:
        kind = (self._config and self._config.other_kind) or listed(self._own, 3)
        if self._module is not None:
            variants = [
                type(v).__name__ for v in getattr(self._module, "lora_variant", {}).values()
            ]
            kind = " ".join([type(self._module).__module__.removesuffix(".layer"), *variants])
        layer = f"{self._prefix[:-1]!r} of {self._joining.label}"
        return f"{layer} has a kind of adapter ({kind}) that cannot be merged here"

    def _renamed(self, name: str) -> Whole:
        return self._whole(name, forms.as_stored, {}, False)

    def _whole(self, name: str, form: Form, paths: Mapping[str, str], is_certain: bool) -> Whole:
        weights, prefix = self._joining.weights, self._prefix
        base = weights[prefix + self._bases[name]] if name in self._bases else None
        if isinstance(base, Whole) and form is forms.as_stored:
            return base
        base = base or f"{prefix}base_layer.{name}"
        parts = {"base": base, **{role: weights[prefix + path] for role, path in paths.items()}}
        return Whole(form, parts, is_certain=is_certain, base=base)

    def _tensor(self, path: str) -> Tensor:
        return self._joining.tensor(self._prefix + path)


@dataclass
class _Factors:
    paths: dict[str, str]  # by role
    is_embedding: bool = False


def _merge(name: str, refusal: str, layer: Any) -> Tensor:
    try:
        layer.merge()
    except Exception as error:
        raise Refusal(f"{refusal}: {error} {WAY_OUT}") from error
    weight: Tensor = getattr(layer.get_base_layer(), name)
    return weight
