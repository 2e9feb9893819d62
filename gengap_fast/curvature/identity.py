"""No curvature: a score is the plain product of two gradients."""

from gengap_fast.curvature.base import Inverse
from gengap_fast.gradients.algebra.terms import Gradients, compacted
from gengap_fast.gradients.engine.context import CallContext


class Identity:
    def inverse(self, damping: float | None) -> Inverse:
        return Inverse(compacted, {}, None, 1, _formed)


def _formed(context: CallContext, gradients: Gradients) -> Gradients:
    for name in gradients.names():
        gradients.densify(name)
    return gradients
