"""What the library needs of a tokenizer. Those of transformers serve."""

from collections.abc import Mapping
from typing import Any, Protocol

from gengap_fast.common.messages import Refusal


class Tokenizer(Protocol):
    def __call__(self, text: str, /, **options: Any) -> Mapping[str, Any]: ...

    def decode(self, ids: Any, /) -> Any: ...


def require_decoder(tokenizer: object) -> None:
    if tokenizer is not None and not hasattr(tokenizer, "decode"):
        raise Refusal(
            f"tokenizer is a {type(tokenizer).__name__}. Pass the tokenizer itself, as from "
            "AutoTokenizer.from_pretrained."
        )
