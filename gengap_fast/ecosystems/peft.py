"""peft's conventions: its names, its layers, and what an adapter's configuration says."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import nn

from gengap_fast.common.messages import Refusal

PREFIX = "base_model.model."
# A model with none of these in its tensors' names has no adapter that changes a weight.
HINTS = (
    *("base_layer.", "modules_to_save.", "trainable_tokens_"),
    *("lora", "ia3_l", "hada_w", "lokr_w", "vera_lambda"),
)
# An adapter's tensor, after the prefix of the layer that it changes.
ADAPTER_TENSOR = re.compile(
    r"((?:.*?\.)?)(?:lora_(?:embedding_)?[Bb]|lora[._]up|ia3_l|hada_w1_a|lokr_w1|vera_lambda_b"
    r"|trainable_tokens_delta)\b"
)
DEFAULT_ADAPTERS_TENSOR = re.compile(r"((?:.*\.)?)\w+\.default(?:\.\w+)?")
SAVED_COPY = re.compile(r"((?:.*\.)?)modules_to_save\.([^.]+)\.(.+)")
LORA_PART = re.compile(
    r"lora_(?P<embedding>embedding_)?(?P<role>A|B|magnitude)(?:_vector)?"
    r"(?:\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<last>\.weight|\.bias)?"
)
TOKENS = "trainable_tokens_delta"

_PREFIX = re.compile(rf"(?<![^.]){re.escape(PREFIX)}")
# A container keeps one entry for each adapter, under the adapter's name.
_LORA_CONTAINERS = rf"lora_(?:embedding_)?[AB]|lora_magnitude_vector|{TOKENS}"
_OTHER_CONTAINERS = (
    r"lora_E|ranknum|modules_to_save|trainable_tokens_original|prompt_encoder"
    r"|(?:ia3|hada|lokr|b?oft|vera)_\w+"
)
_NAME = r"\.(?!weight$|bias$)([^.]+)"
_LORA_NAME = re.compile(rf"\b({_LORA_CONTAINERS}){_NAME}")
_ANY_NAME = re.compile(rf"\b(?:({_LORA_CONTAINERS}|{_OTHER_CONTAINERS}){_NAME}|(\w+)\.default\b)")
_LEFTOVERS = (
    re.compile(r"\b(?:original_module|modules_to_save)\.|(?<=lora_magnitude_vector)\.weight$"),
    re.compile(r"\bmodules_to_save\.[^.]+\."),
)
_DEFAULT_LORA = re.compile(r"(\blora_\w+)\.default\b")


def plain_name(name: str) -> str:
    """A tensor's name without PeftModel's prefix and its adapter's name, which loading chooses.

    Two adapters of one layer get the same name: `plain_names` keeps them apart.
    """
    return _ANY_NAME.sub(r"\1\3", _PREFIX.sub("", name))


def plain_names(names: Collection[str]) -> dict[str, str]:
    """The `plain_name` of all of a model's tensors. Adapters keep their names if they must."""
    for rename in (plain_name, lambda name: _PREFIX.sub("", name)):
        plain = {name: rename(name) for name in names}
        if len(set(plain.values())) == len(plain):
            return plain
    return {name: name for name in names}


def lora_names(names: Iterable[str]) -> set[str]:
    """The LoRA adapters that these tensors belong to. A saved one has no name."""
    return {
        m[2] for name in names if "lora" in name or TOKENS in name if (m := _LORA_NAME.search(name))
    }


def as_default(name: str) -> str:
    """The name that a LoRA's tensor would have in the adapter "default"."""
    return _LORA_NAME.sub(r"\1.default", name)


def saved_or_not(name: str) -> str:
    """One name for a tensor of the default LoRA, in its module and in the file that it saves."""
    if name.endswith(TOKENS):
        return f"{name}.default"
    name = _DEFAULT_LORA.sub(r"\1", name)
    return f"{name}.weight" if name.endswith("lora_magnitude_vector") else name


def saved_twice(names: Collection[str]) -> list[str]:
    """The leftovers of saving embeddings or biases: tensors that also have their usual name."""
    return [
        name
        for name in names
        if "module" in name or "_vector" in name
        if any((usual := form.sub("", name, 1)) != name and usual in names for form in _LEFTOVERS)
    ]


def is_adapter_layer(module: Any) -> bool:
    return hasattr(type(module), "adapter_layer_names") and "base_layer" in module._modules


def has_transposed_experts(layer: Any) -> bool:
    """Whether a module's stacked experts are [inputs, outputs], as transformers marks them."""
    base = layer.get_base_layer() if is_adapter_layer(layer) else layer
    return bool(getattr(base, "is_transposed", False))


def merged_parameters(model: nn.Module) -> set[int]:
    """The ids of the parameters of layers whose adapter is merged into the base."""
    merged = (module for module in model.modules() if getattr(module, "merged", None) is True)
    return {id(parameter) for module in merged for parameter in module.parameters()}


def advice_on_params(model: nn.Module) -> str | None:
    """How to choose a frozen model's adapter, if it has one. '*' would choose the base too."""
    held = {
        name for own in model.modules() for name in getattr(type(own), "adapter_layer_names", ())
    }
    parts = {part for name, _ in model.named_parameters() for part in name.split(".")}
    found = parts & {*(name.rpartition(".")[2] for name in held), "prompt_encoder"}
    patterns = sorted({"*lora_*" if name.startswith("lora_") else f"*{name}*" for name in found})
    if not patterns:
        return None
    return (
        f"Choose its adapter with params={patterns if patterns[1:] else patterns[0]!r}, or load "
        "that with is_trainable=True."
    )


def configs_of(modules: Iterable[nn.Module]) -> list["AdapterConfig"]:
    """The configurations of a model's adapters, from its modules."""
    # A PeftModel keeps a learned prompt's in the private one.
    found = (vars(module).get(key) for module in modules for key in ("peft_config", "_peft_config"))
    configs: Mapping[str, Any] = next(filter(None, found), {})
    return [AdapterConfig(vars(config), "the model") for config in configs.values()]


def ties_tokens(modules: Iterable[Any], layer: nn.Module) -> bool:
    """Whether a model's tied weights follow the tokens that are trained in its `layer`."""
    model = next((module for module in modules if hasattr(module, "get_input_embeddings")), None)
    if model is None or not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    return model.get_input_embeddings() is layer


# Switches that leave the weight W + s·B·A, or whose formula is known.
_KNOWN_SWITCHES = {"use_rslora", "use_dora", "eva_config", "megatron_config"}
# These only matter at the start, and `init_lora_weights` says whether they were used.
_KNOWN_SWITCHES |= {"loftq_config", "corda_config", "astra_config", "lora_ga_config"}
_OTHER_KINDS = {"alora_invocation_tokens", "layer_replication"}
_STARTS_THAT_KEEP_THE_BASE = {"true", "false", "gaussian", "eva", "orthogonal", "nora", "mica"}


class AdapterConfig:
    """What an adapter_config.json says. A `layer` or a `name` is as the adapter's file has it."""

    def __init__(self, entries: Mapping[str, Any], label: str) -> None:
        self._entries, self._label = entries, label
        self.kind = str(getattr(entries["peft_type"], "value", entries["peft_type"]))
        self.base_name = str(entries.get("base_model_name_or_path") or "")
        self.base_revision = str(entries.get("revision") or "main")
        self.is_transposed = bool(entries.get("fan_in_fan_out"))
        # Tokens that are listed with no layer's name are those of the input embedding.
        self.trains_input_tokens = isinstance(entries.get("trainable_token_indices"), list)
        self.parameters = [f".{name}" for name in entries.get("target_parameters") or ()]

    @property
    def other_kind(self) -> str | None:
        """The name of the adapter's kind, or None for a LoRA whose formula is known."""
        if self.kind != "LORA":
            return self.kind
        # peft gains variants often, and switches each on with such a name.
        switches = [
            key
            for key, value in self._entries.items()
            if value
            and key not in _KNOWN_SWITCHES
            and (key in _OTHER_KINDS or key.startswith("use_") or key.endswith("_config"))
        ]
        return f"LORA with {', '.join(switches)}" if switches else None

    @property
    def start_that_changes_the_base(self) -> str | None:
        """The initialization's name if it moves part of the base into the adapter. PiSSA does."""
        start = str(self._entries.get("init_lora_weights", True))
        return None if start.lower() in _STARTS_THAT_KEEP_THE_BASE else start

    def scaling(self, layer: str, rank: int) -> float:
        try:
            patterns = self._entries.get("alpha_pattern") or {}
            # An attention layer passes its own alpha on to its out_proj.
            name = layer.removeprefix(PREFIX).removesuffix(".base_layer.out_proj")
            own = (patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", name))
            alpha = float(next(own, self._entries["lora_alpha"]))
        except (KeyError, TypeError, ValueError, re.error) as error:
            raise Refusal(
                f"The adapter_config.json of {self._label} gives no lora_alpha ({error!r})."
            ) from None
        return alpha / (math.sqrt(rank) if self._entries.get("use_rslora") else rank)

    def trains_bias(self, is_adapted: bool) -> bool:
        """Whether a layer's bias is trained in place, so that the base's own is lost."""
        return self._entries.get("bias") in ("all", is_adapted and "lora_only")

    def adapts_parameter(self, name: str) -> bool:
        return f".{name.removeprefix(PREFIX)}".endswith(tuple(self.parameters))

    def tokens(self, layer: str) -> tuple[int, ...]:
        """The rows of an embedding or a head that the adapter replaces."""
        tokens = self._entries.get("trainable_token_indices") or ()
        if isinstance(tokens, Mapping):
            # A head that is not listed is tied to the embedding.
            listed = [own for name, own in tokens.items() if layer.endswith(name)]
            others = set(map(tuple, tokens.values()))
            tokens = listed[0] if listed else () if len(others) > 1 else others.pop()
        return tuple(tokens)
