"""The few training examples that an index scores exactly."""

import contextlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.driver.scorer import Scorer
from gengap_fast.data.examples import Examples
from gengap_fast.data.fingerprints import checksums
from gengap_fast.gradients.engine.cells import Place
from gengap_fast.gradients.engine.live import live_gradients
from gengap_fast.gradients.engine.tiling import Reduction, example_values
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.gradients.losses.per_example import Loss
from gengap_fast.index.shards import Shards
from gengap_fast.storage.records import Tensors
from gengap_fast.storage.signatures import LENGTHS, Signature

_CHECKED_TOGETHER, _COMPARED = 16, 5
_WHOLE = "Pass the whole training set, as build_index got it."


def require_whole(train: Examples, shards: Shards) -> None:
    if (count := train.stated_length) not in (None, len(shards)):
        raise Refusal(f"train has {count} examples, and the index has {len(shards)}. {_WHOLE}")


def indexed_part(train: Examples, rows: Tensor, shards: Shards) -> Examples:
    """Reads only the `rows` of `train`, and checks that they are the examples in the index."""
    part, stored = train.part(rows.numpy()), shards.looked_up(rows, "checks").numpy()
    for cut, batch in zip(cuts := part.cuts(_CHECKED_TOGETHER), part.read(cuts), strict=True):
        if len(others := np.flatnonzero(checksums(batch).view(np.int32) != stored[cut])):
            if (old := train.with_old_draws()) is not None:
                with contextlib.closing(old):
                    return indexed_part(old, rows, shards)
            raise Refusal(
                f"The index was built from other data: {batch.name(others[0])} is not the one that "
                f"it holds. {_WHOLE} Order, dtypes and padding count."
            )
    return part


def has_stored_lengths(
    scorer: Scorer, part: Examples, rows: Tensor, shards: Shards, loss: Loss | None
) -> bool:
    """Whether a few of the candidates' gradients are as long as the shards say."""
    context, inverse = scorer.context.alone(), scorer.inverse
    lengths = shards.looked_up(rows, "lengths")
    few = lengths.topk(min(_COMPARED, len(rows))).indices.sort().values
    live = live_gradients(context, part.select(few), Scalar("loss", loss), inverse.prepare)
    squares = example_values("", live, lambda prepared: inverse.own_products(context, prepared))
    stored, found = (Signature({LENGTHS: x.tolist()}) for x in (lengths[few], squares.sqrt()))
    return not stored.differing(found, context.runner.model_dtype)


@dataclass
class OnShortlists:
    """Passes each tile to `into`, with `worst` for pairs that are not on a question's shortlist."""

    into: Reduction
    listed: Tensor  # [columns, length], ascending
    worst: float

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        listed = self.listed[place.columns]
        rows = _numbers(place.rows).to(listed.device).expand(len(listed), -1).contiguous()
        places = torch.searchsorted(listed, rows).clamp_max_(listed.shape[1] - 1)
        is_other = listed.gather(1, places) != rows
        return self.into.summarize(place, values.masked_fill_(is_other.T, self.worst))

    def add(self, place: Place, summary: Tensors) -> None:
        self.into.add(place, summary)


@dataclass
class OnRows:
    """Passes to `into` only the ascending `rows` of each tile, renumbered from 0."""

    into: Reduction
    rows: Tensor

    def summarize(self, place: Place, values: Tensor) -> Tensors:
        is_kept, place = self._kept(place)
        return self.into.summarize(place, values[is_kept.to(values.device)])

    def add(self, place: Place, summary: Tensors) -> None:
        self.into.add(self._kept(place)[1], summary)

    def _kept(self, place: Place) -> tuple[Tensor, Place]:
        is_kept = torch.isin(numbers := _numbers(place.rows), self.rows)
        return is_kept, place._replace(rows=torch.searchsorted(self.rows, numbers[is_kept]))


def _numbers(rows: slice | Tensor) -> Tensor:
    return rows if isinstance(rows, Tensor) else torch.arange(rows.start, rows.stop, device="cpu")
