"""What the library needs of a tokenizer. Those of transformers serve."""

from collections.abc import Mapping
from typing import Any, Protocol


class Tokenizer(Protocol):
    def __call__(self, text: str, /) -> Mapping[str, Any]: ...

    def decode(self, ids: Any, /) -> Any: ...
