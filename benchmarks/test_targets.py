"""What each call with a target costs, in plain passes of its model over the same data."""

import pytest

from benchmarks import targets
from benchmarks.report import Passes
from benchmarks.timing import interleaved
from gengap_fast import use_backend


def cost_in_passes(board, job):
    """Once the result has been checked against the reference back end's."""
    with use_backend("reference"):
        expected = job.result(job.call())
    assert (job.result(job.call()) - expected).norm() <= 1e-4 * expected.norm()
    job.unit()
    call, unit = interleaved({"call": job.call, "unit": job.unit}, 3, board.device).values()
    return {"time": call, "a pass": unit, "passes": Passes(call.median / unit.median)}


@pytest.mark.parametrize("name", targets.TARGETS)
def test_passes(board, name):
    target, set_up = targets.TARGETS[name]
    cells = cost_in_passes(board, set_up(board.device))
    board.add("In passes", name, {**cells, "target": target})
