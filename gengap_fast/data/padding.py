"""Joins examples of several lengths into one batch. `checks/padding.py` says where that is safe."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from gengap_fast.data.batches import Batch, joined
from gengap_fast.data.trees import is_branch, layout_of, like, map_leaves

Lengths = tuple[int, ...]  # of the second axis, for each tensor that has one


def lengths_of(batch: Batch) -> Lengths:
    return tuple(leaf.shape[1] for leaf in _sequences((batch.inputs, batch.targets)))


def outline_of(batch: Batch) -> Hashable:
    """A key that is equal for batches that differ only in their lengths."""
    trees = batch.inputs, batch.targets
    return layout_of(map_leaves(lambda x: x[:, :0] if _is_sequence(x) else x, trees))


@dataclass(frozen=True)
class Padding:
    outline: Hashable  # of the examples that may be padded
    token: int  # that fills a column of `input_ids`. Other inputs are filled with 0.
    label: int  # that fills targets
    allowance: float  # how many positions of padding cost as much as one more batch
    # The output's axes that grow with a tensor's length, each with that tensor's number.
    growing: tuple[tuple[int, int], ...] = ()

    def merged(self, batches: Iterable[Batch], most: int, most_bytes: int) -> Iterator[Batch]:
        """`batches` in their order, with neighbours joined wherever that saves work."""
        run: list[Batch] = []
        longest: Lengths = ()
        widths: list[int] = []  # the bytes of one position
        count = used = 0
        for batch in batches:
            if outline_of(batch) != self.outline:
                yield from [*([self.joined(run)] if run else []), batch]
                run = []
                continue
            lengths = lengths_of(batch)
            if run:
                count, longest = count + len(batch), tuple(map(max, longest, lengths))
                size = count * sum(map(int.__mul__, longest, widths))
                used += len(batch) * sum(lengths)
                waste = (count * sum(longest) - used) * max(longest) / max(1, sum(longest))
                if count > most or size > most_bytes or waste > self.allowance:
                    yield self.joined(run)
                    run = []
            if not run:
                count, used, longest = len(batch), len(batch) * sum(lengths), lengths
                leaves = _sequences((batch.inputs, batch.targets))
                widths = [leaf.shape[2:].numel() * leaf.itemsize for leaf in leaves]
            run.append(batch)
        if run:
            yield self.joined(run)

    def joined(self, batches: Sequence[Batch]) -> Batch:
        if len(found := set(map(lengths_of, batches))) == 1:
            return joined(batches)
        longest = tuple(map(max, *found))
        whole = joined([self.padded(batch, longest) for batch in batches])
        return replace(whole, unpadded=tuple(batches))

    def padded(self, batch: Batch, lengths: Lengths) -> Batch:
        """`batch` at these lengths, which may also cut padding off."""
        wanted = iter(lengths)

        def longer(fill: int) -> Callable[[Any, Tensor], Tensor]:
            def pad(key: Any, leaf: Tensor) -> Tensor:
                sizes = *[0, 0] * (leaf.ndim - 2), 0, next(wanted) - leaf.shape[1]
                if not sizes[-1]:
                    return leaf
                return F.pad(leaf, sizes, value=self.token if key == "input_ids" else fill)

            return pad

        inputs = _mapped(longer(0), batch.inputs)
        return replace(batch, inputs=inputs, targets=_mapped(longer(self.label), batch.targets))


def _is_sequence(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.ndim > 1


def _sequences(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _mapped(lambda _, leaf: found.append(leaf), tree)
    return found


def _mapped(function: Callable[[Any, Tensor], Any], tree: Any, key: Any = None) -> Any:
    """Calls `function(key, tensor)` on the sequences, in an order that no dict's own affects."""
    if isinstance(tree, dict):
        found = {name: _mapped(function, tree[name], name) for name in sorted(tree, key=str)}
        return {name: found[name] for name in tree}
    if is_branch(tree):
        return like(tree, [_mapped(function, part) for part in tree])
    return function(key, tree) if _is_sequence(tree) else tree
