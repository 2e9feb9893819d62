"""The report and class sensitivity on all of Fashion-MNIST."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.report import Bytes, Seconds
from benchmarks.timing import timed, with_peak_memory
from examples import datasets
from gengap_fast import class_sensitivity, report


def _trained(x, y):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10)).to(
        x.device
    )
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.cat([torch.randperm(len(x)) for _ in range(3)]).split(128):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model


@pytest.fixture
def fashion(board, slow):
    try:
        (x, y), test = ([t.to(board.device) for t in split] for split in datasets.fashion_mnist())
    except FileNotFoundError as error:
        pytest.skip(str(error))
    return _trained(x, y), (x, y), tuple(test)


def test_the_default_report(board, fashion, tmp_path):
    def call():
        return report(*fashion, path=tmp_path / "report.html")

    memory, (seconds, page) = with_peak_memory(lambda: timed(call, board.device), board.device)
    assert list(page.left_out) == ["Distance by layer", "Training history"]
    cells = {"time": Seconds(seconds), "memory": Bytes.of(memory)}
    board.add("Report", "Fashion-MNIST", cells)


def test_class_sensitivity_as_the_training_set_grows(board, fashion):
    model, (x, y), test = fashion
    for count in (6_000, 20_000, 60_000):

        def call(count=count):
            train = x[:count], y[:count]
            return class_sensitivity(model, train, test, max_memory="1GiB", progress=False)

        memory, (seconds, result) = with_peak_memory(
            lambda: timed(call, board.device), board.device
        )
        assert memory is None or memory <= 1 << 30
        # Each class is swayed most by its own training examples.
        assert (result.matrix.argmax(1).cpu() == torch.arange(10)).sum() >= 8
        each = round(1e9 * seconds / count / len(test[1]))
        cells = {"time": Seconds(seconds), "ns a pair": each, "memory": Bytes.of(memory)}
        board.add("Fashion-MNIST", f"{count:,} × 10,000", cells)
