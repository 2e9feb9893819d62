"""Finds where a function of one number is zero, in few calls."""

from collections.abc import Callable

_MOST_STEPS = 100


def root_between(
    function: Callable[[float], float],
    first: tuple[float, float],
    second: tuple[float, float],
    tolerance: float,
) -> float:
    """False position, by the Illinois rule, between two (x, value) whose values differ in sign."""
    (kept, at_kept), (last, at_last) = first, second
    for _ in range(_MOST_STEPS):
        if at_last == 0 or abs(last - kept) <= tolerance:
            break
        share = at_last / (at_last - at_kept)
        # An infinite value leaves no slope to go by.
        new = last + (kept - last) * (share if 0 < share <= 1 else 0.5)
        if ((found := function(new)) > 0) == (at_last > 0):
            at_kept /= 2
        else:
            kept, at_kept = last, at_last
        last, at_last = new, found
    return last
