"""Which class or group each example belongs to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.digests import digest
from gengap_fast.common.messages import Refusal
from gengap_fast.common.results import table
from gengap_fast.data.examples import Examples
from gengap_fast.data.labels import Names, class_labels, shared_codes
from gengap_fast.ecosystems.pandas import index_of, require_one_order

_MOST_PRINTED = 12


@dataclass(frozen=True)
class Groups:
    names: Names  # those present, ascending
    members: Tensor  # each example's index into them

    def names_on(self, device: torch.device) -> Names:
        return self.names.to(device) if isinstance(self.names, Tensor) else self.names

    @property
    def sizes(self) -> Tensor:
        return self.members.bincount(minlength=len(self.names))

    def present(self, examples: slice | Tensor) -> Tensor:
        """The groups that these examples belong to, ascending."""
        groups: Tensor = self.members[examples].unique()
        return groups

    def sums(self, values: Tensor, examples: slice | Tensor, axis: int) -> Tensor:
        """Sums `values` by group along `axis`, which holds `examples`. A CPU's order is fixed."""
        groups, members = self.members[examples].unique(return_inverse=True)
        shape = *values.shape[:axis], len(groups), *values.shape[axis + 1 :]
        return values.new_zeros(shape).index_add_(axis, members, values)

    def fingerprint(self) -> str:
        return digest([self.members])

    def sample(self, most: int, generator: np.random.Generator) -> Tensor:
        """A mask that keeps at most `most` random examples of each group."""
        order = torch.from_numpy(generator.permutation(len(self.members)))
        by_group = order[self.members[order].argsort(stable=True)].split(self.sizes.tolist())
        kept = torch.zeros_like(self.members, dtype=torch.bool)
        kept[torch.cat([indices[:most] for indices in by_group])] = True
        return kept


def read_groups(examples: Examples, groups: Any, side: str, argument: str) -> Groups:
    """Each example's group, from `groups` (one label per example) or else from the targets."""
    if groups is None:
        if (targets := examples.labels()) is None or not _is_whole(targets):
            raise Refusal(
                f"{side} does not have one integer target for each example, so it has no classes. "
                f"Pass (inputs, targets), and {argument}= if the targets are not class labels."
            )
        groups = targets.flatten().long()
    require_one_order({side: examples.origin.axes.rows, argument: index_of(groups)})
    names, (members,) = shared_codes({argument: groups})
    if len(members) != len(examples):
        raise Refusal(
            f"{argument} has shape {members.shape}, and {side} has {len(examples)} examples. "
            "Give one label for each, in the data set's order."
        )
    return Groups(names, torch.from_numpy(members))


def class_table(
    matrix: Tensor, rows: Names, columns: Names, corner: str, number_format: str
) -> str:
    """The first few classes of each side, as text."""
    shown = zip(class_labels(rows), matrix[:_MOST_PRINTED, :_MOST_PRINTED].tolist(), strict=False)
    cells = [[name, *(format(value, number_format) for value in row)] for name, row in shown]
    text = table([[corner, *class_labels(columns)[:_MOST_PRINTED]], *cells])
    if max(matrix.shape) > _MOST_PRINTED:
        text += f"\n(the first of {len(rows)} × {len(columns)} classes)"
    return text


def _is_whole(values: Tensor) -> bool:
    return not values.is_floating_point() or bool((values.frac() == 0).all())
