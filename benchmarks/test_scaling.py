"""How the Gram matrix of an MLP grows with examples and width, and shrinks with threads."""

import functools

import pytest
import torch

from benchmarks import floors, workloads
from benchmarks.report import Bytes, Ratio
from benchmarks.timing import interleaved, with_peak_memory
from gengap_fast import gradient_gram

pytestmark = pytest.mark.usefixtures("slow")

BUDGET = 256 << 20


def _add_point(board, title, name, count, width, **options):
    build = functools.partial(workloads.mlp, width)
    model, (x, y) = workloads.classifier_with_data(build, [count], board.device)
    ours = functools.partial(gradient_gram, model, (x, y), progress=False, **options)
    memory, gram = with_peak_memory(ours, board.device)
    working = None if memory is None else max(memory - gram.nbytes, 0)
    (passes,) = floors.passes(model, x, y)
    timing, passing = interleaved({"ours": ours, "passes": passes}, 2, board.device).values()
    operations = floors.gram_operations(floors.layer_sizes(model, x), count)
    ratio = Ratio(timing.median / (passing.median + operations / board.flops))
    board.add(title, name, {"time": timing, "ours/floor": ratio, "memory": Bytes.of(working)})
    return working


@pytest.mark.parametrize("count", [128, 512, 2048, 8192])
def test_examples(board, count):
    working = _add_point(board, "Examples, in 256 MiB", f"{count}", count, 512, max_memory=BUDGET)
    assert working is None or working <= BUDGET


@pytest.mark.parametrize("width", [128, 512, 2048])
def test_width(board, width):
    _add_point(board, "Width, 2048 examples", f"{width}", 2048, width)


def test_threads(board):
    if board.device.type != "cpu":
        pytest.skip("threads are a CPU's")
    model, data = workloads.classifier_with_data(workloads.mlp, [2048], board.device)
    most = torch.get_num_threads()

    def with_threads(count):
        torch.set_num_threads(count)
        try:
            return gradient_gram(model, data, progress=False)
        finally:
            torch.set_num_threads(most)

    counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
    calls = {count: functools.partial(with_threads, count) for count in counts}
    for call in calls.values():
        torch.testing.assert_close(call(), with_threads(1), rtol=1e-3, atol=1e-4)
    timings = interleaved(calls, 3, board.device)
    for count, timing in timings.items():
        cells = {"time": timing, "speed-up": Ratio(timings[1].median / timing.median)}
        board.add("Threads, 2048 examples", f"{count}", cells)
