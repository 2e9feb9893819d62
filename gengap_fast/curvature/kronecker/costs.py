"""Chooses the blocks that are cheaper to apply to one side than to rotate both sides into.

Only shapes and counts decide, so that a result keeps its bits from call to call.
"""

from collections.abc import Sequence

from gengap_fast.curvature.base import Pairs
from gengap_fast.curvature.kronecker.blocks import Block
from gengap_fast.gradients.algebra.products import STORE_COST, mixed_costs


def one_sided(blocks: Sequence[Block], pairs: Pairs, itemsize: int) -> set[str]:
    """The weight names of the blocks whose inverse is applied to the smaller side alone.

    That side's formed gradients must fit in `pairs.room`.
    """
    savings = {}
    for block in blocks:
        term = block.own_term(pairs.sample)
        savings[block.weight] = _saving(block, term.positions if term else None, pairs)
    chosen, room = set(), pairs.room
    for block in sorted(blocks, key=lambda block: -savings[block.weight]):
        size = pairs.few * block.groups * block.s.size * block.a.size * itemsize
        if savings[block.weight] > 0 and size <= room:
            chosen.add(block.weight)
            room -= size
    return chosen


def _saving(block: Block, positions: int | None, pairs: Pairs) -> float:
    """The multiply-adds that solving one side saves over rotating both, per weight element.

    `positions` is None for a gradient that is already formed.
    """
    a, s, few = block.a, block.s, pairs.few
    whole, inside = s.size * a.size, s.rank * a.rank
    # What lies outside a basis takes a second product to find.
    a_cost, s_cost = a.cost * (1 + a.is_partial), s.cost * (1 + s.is_partial)
    outside = [(s.size, a.size)] * a.is_partial + [(s.size, a.rank)] * s.is_partial
    if positions and block.stays_factored(positions):
        forming = positions + STORE_COST if positions > 1 else 0
        rotating = positions * (a_cost + s_cost)
        meeting = inside * (forming + few)
        meeting += sum(
            min(few * positions**2 * (q + p), q * p * (forming + few)) for q, p in outside
        )
    else:
        rotating = whole * (positions + STORE_COST) if positions else 0
        rotating += s.size * a_cost + a.rank * s_cost
        meeting = few * (inside + sum(q * p for q, p in outside))
    going_back = a.rank * s.cost + s.size * a.cost + STORE_COST * whole
    unrotated = whole * (min(mixed_costs(positions, few)) if positions else few)
    return (pairs.many * (rotating + meeting - unrotated) - few * going_back) / whole
