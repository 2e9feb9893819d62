"""The tables of Hugging Face's datasets library."""

from collections.abc import Sequence
from typing import Any


def has_splits(data: Any) -> bool:
    return type(data).__name__ in ("DatasetDict", "IterableDatasetDict")


def is_lazy_column(column: Any) -> bool:
    return isinstance(column, Sequence) and type(column).__module__.startswith("datasets.")


def is_table(data: Any) -> bool:
    return type(data).__module__ == "datasets.arrow_dataset"


def is_plain_table(data: Any) -> bool:
    """Whether `data` is a table with no transform, so that rows fetched together are not padded."""
    return is_table(data) and data.format["type"] in (None, "torch", "numpy")
