"""Some examples of one shape, or padded to one, which the model can run together."""

import sys
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import sent
from gengap_fast.data.trees import bundle_in, has_rows, layout_of, leaves, map_leaves, tensors_in

Positions = NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    inputs: Any  # a tensor, a tuple of positional arguments, or a dict of keyword arguments
    targets: Any  # None if there are none
    rows: Tensor  # each example's number in its data set
    source: str  # the argument that it came from
    label_key: str | None = None  # under which a mapping held the targets
    unpadded: tuple["Batch", ...] = ()  # what it was joined from, if it has been padded

    def __len__(self) -> int:
        return self.rows.shape[0]

    def name(self, position: int) -> str:
        return f"example {int(self.rows[position])} of {self.source}"

    def take(self, which: slice | list[int] | Positions) -> "Batch":
        index = None if isinstance(which, slice) else torch.from_numpy(np.asarray(which, np.int64))

        def pick(leaf: Any) -> Any:
            if index is None or not (isinstance(leaf, Tensor) and leaf.ndim):
                return leaf[which] if has_rows(leaf) else leaf
            return leaf.index_select(0, index if leaf.is_cpu else sent(index, leaf.device))

        inputs, targets, rows = map_leaves(pick, (self.inputs, self.targets, self.rows))
        return Batch(inputs, targets, rows, self.source, self.label_key)

    def layout(self) -> Hashable:
        """A key for the batch's structure and shapes. Batches with equal keys can be joined."""
        return layout_of((self.inputs, self.targets)), self.label_key

    @property
    def runs_alone(self) -> bool:
        bundles = filter(None, map(bundle_in, leaves((self.inputs, self.targets))))
        return any(bundle.collate is None for bundle in bundles)

    def nbytes(self) -> int:
        return sum(map(_nbytes, filter(has_rows, leaves((self.inputs, self.targets)))))


def _nbytes(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        return leaf.nbytes
    values = [one.value for one in leaf] if bundle_in(leaf) else leaf.tolist()
    # A PIL image shows its size only when it is converted to an array.
    pictures = (np.asarray(one).nbytes for one in values if hasattr(one, "__array_interface__"))
    return sum(map(_nbytes, tensors_in(values))) + sum(map(sys.getsizeof, values)) + sum(pictures)


def joined(batches: Sequence[Batch]) -> Batch:
    def join(*parts: Any) -> Any:
        if not has_rows(parts[0]):
            return parts[0]
        return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)

    if len(batches) == 1:
        return batches[0]
    inputs, targets, rows = map_leaves(join, *((b.inputs, b.targets, b.rows) for b in batches))
    return replace(batches[0], inputs=inputs, targets=targets, rows=rows)


def split_evenly(span: range, most: int, parts: int = 1) -> list[range]:
    """Cuts `span` into near-equal ranges of at most `most`, a multiple of `parts` if possible."""
    count = min(len(span), -(-len(span) // (most * parts)) * parts)
    return [span[len(span) * k // count : len(span) * (k + 1) // count] for k in range(count)]


def require_finite(tensors: Sequence[tuple[str, Tensor]], what: str, batch: Batch) -> None:
    # A sum is the cheapest test. If it only overflowed, the search finds nothing.
    if not tensors or torch.stack([tensor.sum() for _, tensor in tensors]).isfinite().all():
        return
    for name, tensor in tensors:
        finite = tensor.isfinite().reshape(len(tensor), -1).all(1)
        if not finite.all():
            example = batch.name(int((~finite).nonzero()[0]))
            raise Refusal(
                f"The {what.format(name)} is not finite for {example}. "
                "Check that example, and the weights, for NaN or infinity. If it has no label, "
                "the loss may divide by their number: use .clamp_min(1) on that."
            )
