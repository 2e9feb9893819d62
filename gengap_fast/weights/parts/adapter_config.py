"""What peft's adapter_config.json says about how an adapter joins its base."""

import math
import re
from collections.abc import Mapping
from typing import Any

from gengap_fast.common.messages import Refusal

# Switches that leave the weight W + s·B·A, or that `forms.LowRank` follows.
_KNOWN_SWITCHES = {"use_rslora", "use_dora", "eva_config", "megatron_config"}
# These only matter at the start, and `init_lora_weights` says whether they were used.
_KNOWN_SWITCHES |= {"loftq_config", "corda_config", "astra_config", "lora_ga_config"}
_OTHER_KINDS = {
    "alora_invocation_tokens",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
}
_STARTS_THAT_KEEP_THE_BASE = {"true", "false", "gaussian", "eva", "orthogonal", "nora", "mica"}


class AdapterConfig:
    def __init__(self, entries: Mapping[str, Any], label: str) -> None:
        self._entries, self._label = entries, label
        self.is_transposed = bool(entries.get("fan_in_fan_out"))

    @property
    def other_kind(self) -> str | None:
        """The name of the adapter's kind, or None for a LoRA whose formula is known."""
        if self._entries["peft_type"] != "LORA":
            return str(self._entries["peft_type"])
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
            name = layer.removeprefix("base_model.model.")
            own = (patterns[key] for key in patterns if re.match(rf"(.*\.)?({key})$", name))
            alpha = float(next(own, self._entries["lora_alpha"]))
        except (KeyError, TypeError, ValueError, re.error) as error:
            raise Refusal(
                f"The adapter_config.json of {self._label} gives no lora_alpha ({error!r})."
            ) from None
        return alpha / (math.sqrt(rank) if self._entries.get("use_rslora") else rank)
