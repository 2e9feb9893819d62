"""Each row's nearest other rows, in time that grows little faster than their number."""

import math

import torch
from torch import Tensor

# Up to this many rows, all pairs are compared.
_ALL_PAIRS, _LEAF = 4096, 512


def nearest_rows(rows: Tensor, k: int, trees_a_level: float) -> tuple[Tensor, Tensor]:
    """The distances and places of the `k` nearest that it finds, as `[n, k]`, the nearest first.

    Each tree halves the rows along random directions, and pairs are compared within its leaves.
    """
    count, generator = len(rows), torch.Generator().manual_seed(0)
    depth = 0 if count <= _ALL_PAIRS else math.ceil(math.log2(count / _LEAF))
    squares = rows.new_full((count, k), torch.inf)
    places = torch.zeros(count, k, dtype=torch.int64, device=rows.device)
    for _ in range(1 + round(trees_a_level * depth)):
        along = rows @ torch.randn(rows.shape[1], depth, generator=generator, device="cpu").to(rows)
        leaves = [torch.arange(count, device=rows.device)]
        for level in along.T:
            leaves = [half for own in leaves for half in own[level[own].argsort()].tensor_split(2)]
        for own in leaves:
            # Centred, as a product of two large vectors would lose their small difference.
            part = rows[own] - rows[own].mean(0)
            lengths = part.square().sum(1)
            found = torch.addmm(lengths, part, part.T, alpha=-2).fill_diagonal_(torch.inf)
            values, inside = found.topk(k, largest=False)
            is_known = (own[inside][:, :, None] == places[own][:, None]) & squares[
                own, None
            ].isfinite()
            values = (values + lengths[:, None]).masked_fill(is_known.any(2), torch.inf)
            squares[own], best = torch.cat([squares[own], values], 1).topk(k, largest=False)
            places[own] = torch.cat([places[own], own[inside]], 1).gather(1, best)
    exact = torch.stack([(rows - rows[column]).norm(dim=1) for column in places.T], 1)
    distances, order = exact.sort(dim=1, stable=True)
    return distances, places.gather(1, order)
