"""`EmbeddingBag`: an embedding, and then a sum, mean or maximum over each bag."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.gradients.capture.expansions.host import Host


def embedding_bag(
    host: Host, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    if kwargs.get("scale_grad_by_freq") or not host.is_weight(weight) or not input.numel():
        return None
    return plain_embedding_bag(input, weight, *args, **kwargs)


def plain_embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """`F.embedding_bag` in operations that have a rule, and a second derivative."""
    rows = F.embedding(input, weight, None, max_norm, norm_type, scale_grad_by_freq)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    counted = input != (-1 if padding_idx is None else padding_idx % len(weight))
    if offsets is None:
        return _of_rows(rows, counted[..., None], mode)
    count = len(offsets) - include_last_offset
    places = torch.arange(len(input), dtype=offsets.dtype, device=input.device)
    bags = torch.searchsorted(offsets.contiguous(), places, right=True) - 1
    # An extra bag collects the padding entries, and is then dropped.
    return _of_runs(rows, bags.masked_fill(~counted, count), count + 1, mode)[:count].clone()


def _of_rows(rows: Tensor, counted: Tensor, mode: str) -> Tensor:
    if mode == "max":
        # Of equal values the first wins, as in torch's.
        peaks = rows.masked_fill(~counted, -torch.inf).max(1).values
        return peaks.masked_fill(~counted.any(1), 0)
    sums = rows.masked_fill(~counted, 0).sum(1)
    return sums / counted.sum(1).clamp_min(1) if mode == "mean" else sums


def _of_runs(rows: Tensor, bags: Tensor, count: int, mode: str) -> Tensor:
    zeros = rows.new_zeros(count, rows.shape[1])
    if mode == "max":
        index, values = bags[:, None].expand_as(rows), rows.detach()
        peaks = zeros.scatter_reduce(0, index, values, "amax", include_self=False)
        places = torch.arange(len(rows), device=rows.device)[:, None]
        # An empty bag gets the row of zeros past the end.
        places = places.where(values == peaks[bags], len(rows))
        firsts = places.new_full(zeros.shape, len(rows)).scatter_reduce(0, index, places, "amin")
        return F.pad(rows, (0, 0, 0, 1)).gather(0, firsts)
    sums = zeros.index_put((bags,), rows, accumulate=True)
    return sums / bags.bincount(minlength=count).clamp_min(1)[:, None] if mode == "mean" else sums
