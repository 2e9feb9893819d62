"""What each call with a target costs, in plain passes of its model over the same data."""

import pytest

from benchmarks import targets
from benchmarks.report import Passes
from benchmarks.timing import interleaved, timed
from gengap_fast import use_backend


def cost_in_passes(board, job):
    """Once the result has been checked against the reference back end's."""
    with use_backend("reference"):
        expected = job.result(job.call())
    assert (job.result(job.call()) - expected).norm() <= 1e-4 * expected.norm()
    first, _ = timed(job.unit, board.device)
    # A pass in small batches can be the faster one, as it asks the system for less memory.
    ways = dict(enumerate([job.call, job.unit, lambda: job.unit(8)]))
    call, whole, cut = interleaved(ways, 5 if first < 0.5 else 2, board.device).values()
    passes = [Passes(call.median / unit.median) for unit in (whole, cut)]
    return {"time": call, "passes": passes[0], "of 8 batches": passes[1]}


@pytest.mark.parametrize("name", targets.TARGETS)
def test_passes(board, request, name):
    if name.startswith("full") and board.device.type == "cpu":
        request.getfixturevalue("slow")
    target, set_up = targets.TARGETS[name]
    cells = cost_in_passes(board, set_up(board.device))
    board.add("In passes", name, {**cells, "target": target})
