"""Finds the inputs and the targets in what a user's data yields."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.trees import has_rows, is_branch, leaves, normalized
from gengap_fast.ecosystems.geometric import is_graph
from gengap_fast.ecosystems.transformers import LABEL_KEYS, with_positions_by_row


class Parts(NamedTuple):
    inputs: Any
    targets: Any
    label_key: str | None


def split(tree: Any, name: str) -> Parts:
    inputs, targets = tree, None
    if isinstance(tree, tuple) and is_branch(tree):
        if len(tree) not in (1, 2):
            raise Refusal(
                f"{name} has {len(tree)} parts where (inputs, targets) is expected. Several inputs "
                "go in a tuple of their own, ((x, mask), y), and several batches in a list. To "
                "drop a part of each example, such as its index, pass collate_fn=lambda items: "
                "torch.utils.data.default_collate([item[:2] for item in items])."
            )
        inputs, targets = (*tree, None)[:2]
    if targets is None and isinstance(inputs, dict):
        for key in filter(inputs.__contains__, LABEL_KEYS):
            return Parts({k: v for k, v in inputs.items() if k != key}, inputs[key], key)
    if targets is None and is_graph(inputs):
        targets = getattr(inputs, "y", None)
    return Parts(inputs, targets, None)


def whole_batch(value: Any, name: str) -> Batch:
    """A `Batch` from tensors that the user has joined, with the examples on their first axis."""
    inputs, targets, key = split(normalized(value), name)
    if isinstance(inputs, dict):
        count = max((len(leaf) for leaf in leaves(inputs) if has_rows(leaf)), default=1)
        inputs = with_positions_by_row(inputs, count)
    counts = [sorted({len(x) for x in leaves(part) if has_rows(x)}) for part in (inputs, targets)]
    way_out = (
        "If it is one example, put it in a list. If a collate_fn makes its batches so, pass the "
        "DataLoader itself, or the examples with collate_fn=."
    )
    if not counts[0] or (targets is not None and not counts[1]):
        part = "targets" if counts[0] else "inputs"
        raise Refusal(f"The {part} in {name} hold no tensor with an axis of examples. {way_out}")
    if len({*counts[0], *counts[1]}) > 1:
        found = [
            f"{part} of length {' and '.join(map(str, own))}"
            for part, own in zip(("inputs", "targets"), counts, strict=True)
            if own
        ]
        raise Refusal(
            f"{name} has {' and '.join(found)}. Every tensor needs one row for each example. "
            + way_out
        )
    return as_batch(Parts(inputs, targets, key), torch.arange(counts[0][0], device="cpu"), name)


def as_batch(parts: Parts, rows: Tensor, name: str) -> Batch:
    if any(isinstance(leaf, Tensor) and leaf.layout != torch.strided for leaf in leaves(parts)):
        raise Refusal(f"{name} holds a sparse or jagged tensor. Make it dense.")
    return Batch(parts.inputs, parts.targets, rows, name, parts.label_key)
