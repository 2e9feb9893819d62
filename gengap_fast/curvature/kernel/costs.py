"""Whether a kernel is affordable beside EK-FAC, and with how many landmarks.

Only shapes and counts decide, so that every machine chooses alike. A cost is in multiply-adds of
float32, of which one core does some 3e10 a second.
"""

import math
from typing import NamedTuple

from gengap_fast.curvature.kernel.fit import fit_bytes
from gengap_fast.curvature.kernel.likeness import COMPARED
from gengap_fast.curvature.kronecker.moments import WIDEST_FACTOR
from gengap_fast.gradients.algebra.products import STORE_COST
from gengap_fast.gradients.algebra.terms import Gradients

# A kernel may cost this much, or so many times what EK-FAC costs at least.
_ALWAYS_AFFORDABLE, _TIMES_EKFAC = 1e12, 3
_MOST_BYTES = 2 << 30
_RANKS = 3072, 2048, 1536, 1024
# A float64 eigendecomposition over n³, and turning one pair's product into a change in loss.
_EIGH, _SCORE = 8, 500
# A pass runs well below the speed of a large product of matrices.
_PASS = 6
# The gradients that are taken to be held at once.
_PANEL_BYTES = 512 << 20


class Counts(NamedTuple):
    train: int
    rows: int  # how many training examples are scored
    columns: int  # and on how many test examples


class _Example(NamedTuple):
    """The shapes of a mean example's gradient."""

    terms: list[tuple[int, int, int, float]]  # each weight's groups, q, p and positions
    formed: float  # how many elements are not kept as factors
    nbytes: float

    @property
    def pass_cost(self) -> float:
        return _PASS * sum(map(math.prod, self.terms)) + STORE_COST * self.formed


def affordable_rank(sample: Gradients, counts: Counts, share: float = 1) -> int | None:
    """The most landmarks that are affordable, which may be all the examples, or None.

    `sample` is of the largest examples, and a mean one has this `share` of their size.
    """
    terms = [(*term.shape, max(1, share * term.positions)) for term in sample.outer.values()]
    formed = share * sum(term.gradients.shape[1:].numel() for term in sample.lookups.values())
    formed += sum(rows.shape[1] for rows in sample.dense.values())
    example = _Example(terms, formed, max(1, share * sample.example_bytes))
    allowed = max(_ALWAYS_AFFORDABLE, _TIMES_EKFAC * _ekfac_cost(example, counts))
    for rank in (counts.train, *(rank for rank in _RANKS if rank < counts.train)):
        if fit_bytes(counts.train, rank) <= _MOST_BYTES and _cost(example, counts, rank) <= allowed:
            return rank
    return None


def _cost(example: _Example, counts: Counts, rank: int) -> float:
    count, rows, columns = counts
    panel = max(1, _PANEL_BYTES // example.nbytes)
    if rank == count:
        pairs, solving = count**2 / 2, (_EIGH + 2) * count**3
        passes = 1 + math.ceil(count / panel) / 2
    else:
        pairs, solving = count * rank, 2 * _EIGH * rank**3 + 6 * count * rank**2
        passes = 2 + math.ceil(rank / panel)
    solving += columns * (2 * (rank + rows) * rank + _SCORE * rows)
    examples = passes * count + math.ceil(columns / panel) * rank + 2 * columns
    pairs += rank * columns + 1.5 * min(COMPARED, count) ** 2
    pair = example.formed + sum(
        g * min(t**2 * (p + q), p * q * (1 + 2 * (t + STORE_COST) / panel))
        for g, q, p, t in example.terms
    )
    return examples * example.pass_cost + pairs * pair + solving


def _ekfac_cost(example: _Example, counts: Counts) -> float:
    """Its passes, its factors in float64, their eigenvectors, its rotations and its pairs."""
    (count, rows, columns), terms = counts, example.terms
    # Each side of a block: its groups, its positions, its width, and the rank of its basis.
    sides = [(g, t, w, min(w, count * t)) for g, *widths, t in terms for w in widths]
    sides = [side for side in sides if side[2] <= WIDEST_FACTOR]
    rotation = sum(g * t * width * rank for g, t, width, rank in sides)
    bases = _EIGH * sum(g * rank**3 for g, _, _, rank in sides)
    pair = sum(g * min(p * q, count * t * min(p, q)) for g, q, p, t in terms) + example.formed
    passes = (count + columns) * (example.pass_cost + rotation) + 2 * count * rotation
    return passes + bases + rows * columns * pair
