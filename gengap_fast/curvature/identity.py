"""No curvature: a score is the plain product of two gradients."""

from gengap_fast.curvature.base import Inverse
from gengap_fast.gradients.algebra.terms import compacted


class Identity:
    def inverse(self, damping: float | None) -> Inverse:
        return Inverse(compacted, {}, None, 1)
