"""The report and class sensitivity on all of Fashion-MNIST."""

import pytest
import torch
import torch.nn.functional as F

from benchmarks.report import Bytes, Seconds
from benchmarks.timing import timed, with_peak_memory
from examples import datasets, training
from gengap_fast import class_sensitivity, report


def _trained(x, y, kind="mlp", epochs=3):
    torch.manual_seed(0)
    model = training.network(kind, x, 32 if kind == "mlp" else 128, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.cat([torch.randperm(len(x)) for _ in range(epochs)]).split(128):
        optimizer.zero_grad()
        F.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
    return model.eval()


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


@pytest.mark.parametrize(
    ("kind", "counts", "per_class"),
    [
        ("mlp", (2000, 1000), None),
        ("mlp", (60_000, 10_000), 200),
        ("cnn", (4000, 1000), None),
        ("cnn", (60_000, 10_000), 200),
    ],
)
def test_the_default_class_sensitivity(board, fashion, kind, counts, per_class):
    train, test = ([x[:n] for x in side] for side, n in zip(fashion[1:], counts, strict=True))
    model = _trained(*train, kind, epochs=2 if per_class else 10)

    def one_pass():
        for x, y in zip(*(part.split(128) for part in train), strict=True):
            F.cross_entropy(model(x), y).backward()

    def call(curvature):
        options = {"curvature": curvature, "per_class": per_class, "progress": False}
        return timed(lambda: class_sensitivity(model, train, test, **options), board.device)

    unit, (ekfac, other) = min(timed(one_pass, board.device)[0] for _ in range(2)), call("ekfac")
    memory, (seconds, found) = with_peak_memory(lambda: call("auto"), board.device)
    # Two classes sway themselves more than each other, and EK-FAC shows the same pattern.
    own = found.matrix.diagonal()
    assert (found.matrix * found.matrix.T <= own.outer(own)).all()
    assert torch.stack([found.matrix, other.matrix]).flatten(1).log().corrcoef()[0, 1] > 0.9
    cells = {"landmarks": found.rank or "all", "calibration": found.calibration}
    cells |= {"time": Seconds(seconds), "passes": round(seconds / unit)}
    cells |= {"over EK-FAC": round(seconds / ekfac, 1), "memory": Bytes.of(memory)}
    name = "{}, {:,} × {:,}".format(kind.upper(), *counts)
    board.add("Default sensitivity", name + f", per_class={per_class}" * bool(per_class), cells)


def test_class_sensitivity_as_the_training_set_grows(board, fashion):
    model, (x, y), test = fashion
    for count in (6_000, 20_000, 60_000):

        def call(count=count):
            train = x[:count], y[:count]
            return class_sensitivity(model, train, test, curvature="ekfac", max_memory="1GiB")

        memory, (seconds, result) = with_peak_memory(
            lambda: timed(call, board.device), board.device
        )
        assert memory is None or memory <= 1 << 30
        # Each class is swayed most by its own training examples.
        assert (result.matrix.argmax(1).cpu() == torch.arange(10)).sum() >= 8
        each = round(1e9 * seconds / count / len(test[1]))
        cells = {"time": Seconds(seconds), "ns a pair": each, "memory": Bytes.of(memory)}
        board.add("Fashion-MNIST", f"{count:,} × 10,000", cells)
