"""Finds examples whose inputs are the same or nearly so, within train and between it and test.

A near copy lies far closer than the other neighbours of both. How much closer that must be
depends on the data's dimension, as in few dimensions close pairs arise by chance.
"""

import difflib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.fingerprints import input_digests
from gengap_fast.data.nearest import nearest_rows
from gengap_fast.data.trees import leaves

_READ_BYTES, _NEIGHBOURS, _REDRAWN = 16 << 20, 8, 32
# The share of near copies that may be expected to be chance.
_FALSE_SHARE = 0.05
_DENSEST = 1e4
_FITTED, _POOLED, _COMPONENTS, _TOKEN_WIDTH = 1024, 2048, 48, 128
# A copy's distance beside that of two random examples, and the share of tokens that it keeps.
_MOST_DISTANCE, _LEAST_TOKENS = 0.3, 0.7


class Copies(NamedTuple):
    duplicates: Tensor  # [k, 2]: an earlier training example, and each one that repeats it
    leaks: Tensor  # [k, 2]: a training example, and each test example that repeats it
    exact_duplicates: Tensor  # whether each pair is equal bit for bit
    exact_leaks: Tensor
    finds_near: bool


class _Kind(Protocol):
    trees_a_level: float
    closest: float  # the most that a copy's distance may be, beside that of the last neighbour

    def values(self, batch: Batch) -> Tensor: ...

    def embedded(self, values: Tensor) -> Tensor: ...

    def are_alike(self, first: Tensor, second: Tensor) -> bool: ...


def find_copies(train: Examples, test: Examples) -> Copies:
    """Labels play no part. Examples are numbered through train and then test."""
    for side in train, test:
        _require_plain(side)
    count, total, kinds = len(train), len(train) + len(test), _kinds_of(train, test)
    digests, rows = [b""] * total, None
    for numbers, batch in _read(train, test):
        for number, digest in zip(numbers.tolist(), input_digests(batch), strict=True):
            digests[number] = digest
        if kinds:
            found = torch.cat([kind.embedded(kind.values(batch)) for kind in kinds], 1)
            rows = found.new_zeros(total, found.shape[1]) if rows is None else rows
            rows[numbers] = found
    seen: dict[bytes, int] = {}
    firsts = torch.tensor([seen.setdefault(d, k) for k, d in enumerate(digests)], device="cpu")
    numbers = torch.arange(total, device="cpu")
    sources, distinct = firsts.clone(), numbers[firsts == numbers]
    if rows is not None and len(distinct) > _NEIGHBOURS:
        pairs = distinct[_close_pairs(rows[distinct], kinds)]
        pairs = pairs[pairs[:, 0] < count]
        is_wanted = torch.isin(numbers, pairs)
        values = {
            number: row
            for own, batch in _read(train, test, is_wanted)
            for number, *row in zip(own.tolist(), *(k.values(batch) for k in kinds), strict=True)
        }
        for first, second in pairs.tolist():
            sides = zip(kinds, values[first], values[second], strict=True)
            if sources[second] == second and all(kind.are_alike(*own) for kind, *own in sides):
                sources[second] = first
        # A test example that repeats only another test example may share its source.
        sources = sources.where(firsts == numbers, firsts.where(firsts < count, sources[firsts]))
    pairs = torch.stack([sources, numbers], 1)[(sources != numbers) & (sources < count)]
    is_leak, is_exact = pairs[:, 1] >= count, firsts[pairs[:, 1]] == pairs[:, 0]
    leaks = pairs[is_leak] - pairs.new_tensor([0, count])
    return Copies(pairs[~is_leak], leaks, is_exact[~is_leak], is_exact[is_leak], bool(kinds))


def _require_plain(examples: Examples) -> None:
    positions = np.arange(min(len(examples), _REDRAWN))
    if sorted(examples.checksums(positions, 0)) != sorted(examples.checksums(positions, 1)):
        raise Refusal(
            f"{examples.source} is augmented at random, which would hide its copies. To find them, "
            'pass it without augmentation, and sections=["Findings", "Duplicates and leaks"].'
        )


def _read(
    train: Examples, test: Examples, is_wanted: Tensor | None = None
) -> Iterator[tuple[Tensor, Batch]]:
    for first, side in (0, train), (len(train), test):
        own = side if is_wanted is None else side.select(is_wanted[first : first + len(side)])
        yield from ((first + batch.rows, batch) for batch in _batches(own))


def _batches(examples: Examples) -> Iterator[Batch]:
    if len(examples):
        size = _READ_BYTES // max(1, next(examples.shapes()).first(1).nbytes())
        yield from examples.by_shape().batches(max(1, min(size, 4096)))


def _close_pairs(rows: Tensor, kinds: Sequence[_Kind]) -> Tensor:
    """`[k, 2]`, each with its lower number first, and the closest pairs first."""
    distances, places = nearest_rows(rows, _NEIGHBOURS, max(kind.trees_a_level for kind in kinds))
    # In d dimensions, the k-th neighbour's distance grows as k^(1/d). The first may be a copy.
    growth = float((distances[:, 3] / distances[:, 1]).nan_to_num(1).log().median())
    dimensions, last = math.log(2) / max(growth, 1e-9), distances[:, -1]
    # Where all the neighbours are copies, they lie more densely than the data does anywhere.
    last = last.clamp_min(last.median() * min(0.5, _DENSEST ** (-1 / dimensions)))
    ratios = (distances / last[:, None].minimum(last[places])).nan_to_num(1).clamp_max(1)
    chances = _NEIGHBOURS * ratios**dimensions
    # Benjamini and Hochberg's rule: the more close pairs there are, the less close they need be.
    least = chances.amin(1).sort().values
    allowed = _FALSE_SHARE * torch.arange(1, len(rows) + 1, device="cpu") / len(rows)
    limit = allowed.where(least <= allowed, 0).max()
    own, columns = ((chances <= limit) & (ratios < max(kind.closest for kind in kinds))).nonzero().T
    order = distances[own, columns].argsort(stable=True)
    return torch.stack([own, places[own, columns]], 1).sort(1).values[order]


def _kinds_of(train: Examples, test: Examples) -> list[_Kind]:
    """A copy must be alike in each. Inputs such as graphs have none, and are compared exactly."""
    firsts = [b for side in (train, test) for b in side.one_with_each_set_of_columns()]
    kinds: list[_Kind] = [_Numbers(train)] if all(map(_numbers, firsts)) else []
    return [*kinds, _Tokens()] if all(map(_tokens, firsts)) else kinds


def _tensors(batch: Batch) -> list[Tensor]:
    inputs = batch.inputs
    inputs = [inputs[k] for k in sorted(inputs, key=str)] if isinstance(inputs, dict) else [inputs]
    return [x for x in leaves(tuple(inputs)) if isinstance(x, Tensor) and x.ndim and x.numel()]


def _tokens(batch: Batch) -> list[Tensor]:
    """Texts, and rows of categories."""
    named = sorted(map(str, batch.inputs)) if isinstance(batch.inputs, dict) else []
    found = [batch.inputs[name] for name in named if name.endswith("input_ids")] or _tensors(batch)
    own = (x for x in found if isinstance(x, Tensor) and x.ndim == 2)
    return [x for x in own if x.dtype in (torch.int32, torch.int64)]


def _numbers(batch: Batch) -> list[Tensor]:
    """Beside tokens, anything of their shape is a mask."""
    shapes = {ids.shape for ids in _tokens(batch)}
    own = (x for x in _tensors(batch) if x.shape not in shapes and not x.is_complex())
    return [x for x in own if x.is_floating_point() or x.ndim == 1 or not shapes]


class _Numbers:
    """Images and tables, compared along their main components, which leaves out most noise."""

    trees_a_level, closest = 0.5, 0.55

    def __init__(self, train: Examples) -> None:
        self._width = min(_POOLED, sum(x[0].numel() for x in _numbers(train.first(1))))
        sample = torch.cat([*map(self.values, _batches(train.sample(_FITTED)))])
        self._mean, spreads = sample.mean(0), sample.std(0, correction=0)
        # No column in large units may drown the others.
        self._scales = spreads.clamp_min(spreads[spreads > 0].median().nan_to_num(1))
        centred = ((sample - self._mean) / self._scales).float()
        self._typical = float(2 * centred.square().sum(1).mean()) ** 0.5
        generator = torch.Generator().manual_seed(0)
        shape = self._width, min(self._width, _COMPONENTS)
        self._basis = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for _ in range(2):
            self._basis = torch.linalg.qr(centred.T @ (centred @ self._basis)).Q

    def values(self, batch: Batch) -> Tensor:
        rows = torch.cat([x.reshape(len(x), -1).cpu().double() for x in _numbers(batch)], 1)
        rows = rows.nan_to_num_(0, 0, 0)
        return rows if rows.shape[1] == self._width else F.adaptive_avg_pool1d(rows, self._width)

    def embedded(self, values: Tensor) -> Tensor:
        return (values - self._mean).div_(self._scales).float() @ self._basis / (self._typical or 1)

    def are_alike(self, first: Tensor, second: Tensor) -> bool:
        return bool(((first - second) / self._scales).norm() < _MOST_DISTANCE * self._typical)


class _Tokens:
    """Texts, as counts of their tokens and of their pairs of tokens."""

    trees_a_level, closest = 2.0, 0.7

    def values(self, batch: Batch) -> Tensor:
        """−1 stands for a token that repeats the one before, as padding does."""
        ids = torch.cat(_tokens(batch), 1).cpu().long()
        return ids.masked_fill(ids == F.pad(ids[:, :-1], (1, 0), value=-1), -1)

    def embedded(self, values: Tensor) -> Tensor:
        rows = torch.zeros(len(values), _TOKEN_WIDTH, dtype=torch.float32, device="cpu")
        for keys in values, values * 1_000_003 + F.pad(values[:, :-1], (1, 0)) + 7:
            for _ in range(2):
                keys = (keys ^ keys >> 31) * 0x2545F4914F6CDD1D
            signs = (keys >> 62 & 1).mul_(2).sub_(1) * (values >= 0)
            rows.scatter_add_(1, (keys >> 40) % _TOKEN_WIDTH, signs.float())
        return F.normalize(rows)

    def are_alike(self, first: Tensor, second: Tensor) -> bool:
        own, other = (x[x >= 0].tolist() for x in (first, second))
        return difflib.SequenceMatcher(None, own, other, autojunk=False).ratio() >= _LEAST_TOKENS
