"""An exact curvature as a matrix, diagonalized once so that it serves any damping."""

import functools

import torch
from torch import Tensor

from gengap_fast.common.memory import require_room, size_text
from gengap_fast.common.messages import Refusal
from gengap_fast.curvature.base import Inverse, default_damping, exact_default_damping
from gengap_fast.curvature.exact.flat import as_gradients, as_rows, flat_inverse, parameter_count
from gengap_fast.curvature.exact.second_order import ExactCurvature
from gengap_fast.gradients.algebra.terms import Gradients
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.tiling import Solver
from gengap_fast.storage.records import Record, Tensors

_MOST_PARAMETERS = 8192
# A matrix this small is not held to max_memory.
_FEW_PARAMETERS = 1024
# The matrix, its eigenvectors and the work space that finds them, in float64.
_BYTES_AN_ENTRY = 32
# How far above its own error an eigenvalue must lie, once damped.
_CLEARANCE = 100


class Dense:
    def __init__(self, record: Record, context: CallContext) -> None:
        self._values, self._vectors = record.tensors["eigenvalues"], record.tensors["eigenvectors"]
        self._error, self._context = record.fields["error"], context

    def inverse(self, damping: float | None) -> Inverse:
        shift = exact_default_damping(self._values.mean()) if damping is None else damping
        damped = self._values + shift
        if not (least := float(damped.abs().min())) > _CLEARANCE * self._error:
            precision = "" if self._context.dtype == torch.float64 else ", or use model.double()"
            raise Refusal(
                f"At damping={shift:.3g} the curvature is singular to rounding: its eigenvalues "
                f"run from {self._values[0]:.3g} to {self._values[-1]:.3g}, and one is left at "
                f"{least:.1e}. Raise damping{precision}."
            )
        # Each example takes three rows in float64.
        most = max(1, self._context.scratch_bytes // (24 * len(damped)))
        solver = Solver(functools.partial(self._solve, damped), most)
        is_light = damping is not None and damping < default_damping(self._values.mean().abs())
        condition = float(damped.abs().max()) / least if is_light else 1
        return flat_inverse(self._context, solver, condition)

    def _solve(self, damped: Tensor, context: CallContext, gradients: Gradients) -> Gradients:
        rotated = as_rows(gradients).double() @ self._vectors
        return as_gradients((rotated.div_(damped) @ self._vectors.T).to(context.dtype))


def suits_dense(context: CallContext) -> bool:
    return parameter_count(context) <= _MOST_PARAMETERS and _is_within_budget(context)


def bytes_if_over_budget(context: CallContext) -> int | None:
    """What a dense curvature needs, if `max_memory` is the only reason not to form it."""
    count = parameter_count(context)
    is_over = count <= _MOST_PARAMETERS and not _is_within_budget(context)
    return _BYTES_AN_ENTRY * count**2 if is_over else None


def require_room_for_dense(context: CallContext) -> None:
    count = parameter_count(context)
    what, size = f"A dense curvature of {count:,} parameters", _BYTES_AN_ENTRY * count**2
    advice = 'Use solver="iterative" or kind="ekfac", or choose fewer params.'
    require_room(what, size, context.device, advice)
    if not _is_within_budget(context):
        raise Refusal(
            f"{what} needs {size_text(size)}, and max_memory allows {size_text(context.budget)}. "
            f"Raise max_memory. Or: {advice}"
        )


def fit_dense(context: CallContext, curvature: ExactCurvature) -> Record:
    stage = context.store.stage("matrix", lambda: _symmetric(*curvature.matrix()))

    def eigen(matrix: Tensor) -> Tensors:
        values, vectors = torch.linalg.eigh(matrix)
        # In the order in which they are stored, so that a loaded copy rounds alike.
        return {"eigenvalues": values, "eigenvectors": vectors.contiguous()}

    ((_, found),) = context.ranks.map(eigen, [stage.tensors["matrix"]])
    values = found["eigenvalues"]
    error = stage.fields["error"] + torch.finfo(torch.float64).eps * float(values.abs().max())
    return Record({"form": "dense", "error": error}, found).to(context.device)


def _symmetric(matrix: Tensor, is_upper: bool) -> Record:
    """The symmetrized matrix, with an estimate of the rounding error of a typical eigenvalue.

    The estimate comes from the disagreement between the two triangles.
    """
    if is_upper:
        matrix.triu_().add_(matrix.triu(1).T)
    error = float((matrix - matrix.T).norm()) / len(matrix)
    return Record({"error": error}, {"matrix": (matrix + matrix.T).div_(2)})


def _is_within_budget(context: CallContext) -> bool:
    count = parameter_count(context)
    return count <= _FEW_PARAMETERS or _BYTES_AN_ENTRY * count**2 <= context.budget
