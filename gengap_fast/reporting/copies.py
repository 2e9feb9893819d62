"""Finds examples whose inputs are the same or nearly so, within train and between it and test.

A near copy lies far closer than the other neighbours of both. How much closer that must be
depends on the data's dimension, as in few dimensions close pairs arise by chance.
"""

import difflib
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.fingerprints import input_digests
from gengap_fast.data.nearest import nearest_rows
from gengap_fast.data.trees import leaves

_READ_BYTES, _NEIGHBOURS = 16 << 20, 8
# The share of near copies that may be expected to be chance.
_FALSE_SHARE = 0.05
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
    count, total, kind = len(train), len(train) + len(test), _kind_of(train, test)
    digests, rows = [b""] * total, None
    for numbers, batch in _read(train, test):
        for number, digest in zip(numbers.tolist(), input_digests(batch), strict=True):
            digests[number] = digest
        if kind is not None:
            found = kind.embedded(kind.values(batch))
            rows = found.new_zeros(total, found.shape[1]) if rows is None else rows
            rows[numbers] = found
    seen: dict[bytes, int] = {}
    firsts = torch.tensor([seen.setdefault(d, k) for k, d in enumerate(digests)], device="cpu")
    numbers = torch.arange(total, device="cpu")
    sources, distinct = firsts.clone(), numbers[firsts == numbers]
    if kind is not None and rows is not None and len(distinct) > _NEIGHBOURS:
        pairs = distinct[_close_pairs(rows[distinct], kind)]
        pairs = pairs[pairs[:, 0] < count]
        is_wanted = torch.isin(numbers, pairs)
        values = {
            number: row
            for own, batch in _read(train, test, is_wanted)
            for number, row in zip(own.tolist(), kind.values(batch), strict=True)
        }
        for first, second in pairs.tolist():
            if sources[second] == second and kind.are_alike(values[first], values[second]):
                sources[second] = first
        # A test example that repeats only another test example may share its source.
        sources = sources.where(firsts == numbers, firsts.where(firsts < count, sources[firsts]))
    pairs = torch.stack([sources, numbers], 1)[(sources != numbers) & (sources < count)]
    is_leak, is_exact = pairs[:, 1] >= count, firsts[pairs[:, 1]] == pairs[:, 0]
    leaks = pairs[is_leak] - pairs.new_tensor([0, count])
    return Copies(pairs[~is_leak], leaks, is_exact[~is_leak], is_exact[is_leak], kind is not None)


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


def _close_pairs(rows: Tensor, kind: _Kind) -> Tensor:
    """`[k, 2]`, each with its lower number first, and the closest pairs first."""
    distances, places = nearest_rows(rows, _NEIGHBOURS, kind.trees_a_level)
    last = distances[:, -1]
    # In d dimensions, the k-th neighbour's distance grows as k^(1/d). The first may be a copy.
    growth = float((distances[:, 3] / distances[:, 1]).nan_to_num(1).log().median())
    ratios = (distances / last[:, None].minimum(last[places])).nan_to_num(1).clamp_max(1)
    chances = _NEIGHBOURS * ratios ** (math.log(2) / max(growth, 1e-9))
    # Benjamini and Hochberg's rule: the more close pairs there are, the less close they need be.
    least = chances.amin(1).sort().values
    allowed = _FALSE_SHARE * torch.arange(1, len(rows) + 1, device="cpu") / len(rows)
    limit = allowed.where(least <= allowed, 0).max()
    own, columns = ((chances <= limit) & (ratios < kind.closest)).nonzero().T
    order = distances[own, columns].argsort(stable=True)
    return torch.stack([own, places[own, columns]], 1).sort(1).values[order]


def _kind_of(train: Examples, test: Examples) -> _Kind | None:
    """None for inputs such as graphs, which are only compared exactly."""
    firsts = [b for side in (train, test) for b in side.one_with_each_set_of_columns()]
    if all(_numbers(batch) for batch in firsts):
        return _Numbers(train)
    return _Tokens() if all(_tokens(batch) is not None for batch in firsts) else None


def _tensors(batch: Batch) -> list[Tensor]:
    inputs = batch.inputs
    inputs = [inputs[k] for k in sorted(inputs, key=str)] if isinstance(inputs, dict) else [inputs]
    return [x for x in leaves(tuple(inputs)) if isinstance(x, Tensor) and x.ndim and x.numel()]


def _tokens(batch: Batch) -> Tensor | None:
    named = batch.inputs.get("input_ids") if isinstance(batch.inputs, dict) else None
    others = (x for x in _tensors(batch) if x.ndim == 2 and x.dtype in (torch.int32, torch.int64))
    return named if isinstance(named, Tensor) else max(others, key=Tensor.max, default=None)


def _numbers(batch: Batch) -> list[Tensor]:
    """Beside tokens, a float of their shape is a mask."""
    ids = _tokens(batch)
    own = (x for x in _tensors(batch) if ids is None or x.shape != ids.shape)
    return [x for x in own if x.is_floating_point() or (ids is None and not x.is_complex())]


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
        return (values - self._mean).div_(self._scales).float() @ self._basis

    def are_alike(self, first: Tensor, second: Tensor) -> bool:
        return bool(((first - second) / self._scales).norm() < _MOST_DISTANCE * self._typical)


class _Tokens:
    """Texts, as counts of their tokens and of their pairs of tokens."""

    trees_a_level, closest = 2.0, 0.7

    def values(self, batch: Batch) -> Tensor:
        """−1 stands for a token that repeats the one before, as padding does."""
        ids = _tokens(batch)
        assert ids is not None
        ids = ids.reshape(len(ids), -1).cpu().long()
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
