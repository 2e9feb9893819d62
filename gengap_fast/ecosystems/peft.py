"""What peft calls things."""

import re
from collections.abc import Collection

PREFIX = "base_model.model."
_PREFIX = re.compile(r"(?<![^.])base_model\.model\.")
# A container keeps one entry for each adapter, under the adapter's name.
_CONTAINERS = (
    r"lora_(?:embedding_)?[ABE]|lora_magnitude_vector|modules_to_save|trainable_tokens_\w+"
    r"|prompt_encoder|ranknum|(?:ia3|hada|lokr|b?oft|vera)_\w+"
)
_ADAPTER_NAME = re.compile(
    rf"(?<![^.])(?:(?P<container>{_CONTAINERS})\.(?!weight$|bias$)[^.]+|(?P<other>\w+)\.default)"
    r"(?![^.])"
)


def plain_name(name: str) -> str:
    """A tensor's name without PeftModel's prefix and its adapter's name, which loading chooses.

    Two adapters of one layer get the same name: `plain_names` keeps them apart.
    """
    return _ADAPTER_NAME.sub(r"\g<container>\g<other>", _PREFIX.sub("", name))


def plain_names(names: Collection[str]) -> dict[str, str]:
    """The `plain_name` of all of a model's tensors. Adapters keep their names if they must."""
    for rename in (plain_name, lambda name: _PREFIX.sub("", name)):
        plain = {name: rename(name) for name in names}
        if len(set(plain.values())) == len(plain):
            return plain
    return {name: name for name in names}
