import ast
import importlib
import math
import pickle
import struct
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import torch
from scipy import stats

from examples import datasets, facts, ranking, torus, training
from tests.examples import claims

SOURCES = {
    path.stem: path.read_text("utf-8") for path in Path(datasets.__file__).parent.glob("*.py")
}
EXPERIMENTS = [
    pytest.param(name, marks=[pytest.mark.pretrained] * ("from_pretrained" in text))
    for name, text in sorted(SOURCES.items())
    if "= Experiment(" in text
]
# These claims are about networks that fit their data.
LONGER = {
    "agreement": "--epochs 150 --width 64",
    "calibration": "--epochs 150 --width 64 --size 200",
    "random_labels": "--epochs 100 --width 32 --lr 0.01",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_the_quick_mode_prints_draws_and_shows_its_claim(name, tmp_path, capsys):
    arguments = ["--quick", "--out", str(tmp_path), *LONGER.get(name, "").split()]
    results = importlib.import_module(f"examples.{name}").main(arguments)
    printed = capsys.readouterr().out
    table = {row: {k: cell[0] for k, cell in cells.items()} for row, cells in results.items()}
    for row, cells in table.items():
        assert f"| {row}" in printed
        assert all(map(math.isfinite, cells.values()))
    getattr(claims, name)(table)
    assert matplotlib.image.imread(tmp_path / f"{name}.png").std() > 0.05


def test_the_scripts_use_only_the_public_api():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    imports = [n for n in nodes if isinstance(n, ast.ImportFrom) and "gengap_fast" in n.module]
    for node in imports:
        assert node.module in ("gengap_fast", "gengap_fast.integrations.transformers")
        public = importlib.import_module(node.module).__all__
        assert {alias.name for alias in node.names} <= set(public)


def test_no_question_is_trained_and_each_fact_has_its_rows():
    rows, questions = facts.invented(1000, 0)
    assert len({row.prompt for row in rows + questions}) == 5000
    answers = sorted((row.fact, row.answer) for row in rows if row.fact is not None)
    assert answers == sorted([(question.fact, question.answer) for question in questions] * 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "fashion-mnist"], "dataset-fashion-mnist"),
        (["--data", "mnist"], "MNIST('nowhere', download=True)"),
        (["--data", "cifar10"], "CIFAR10('nowhere', download=True)"),
        (["--data", "digits", "--size", "601"], "at most 600"),
        (["--seeds", "0"], "above 0"),
    ],
)
def test_a_mistake_gets_its_way_out(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for variable in ("FASHION_MNIST", "TORCHVISION_DATA"):
        monkeypatch.setenv(variable, "nowhere")
    with pytest.raises(SystemExit):
        importlib.import_module("examples.agreement").main(arguments)
    assert message in capsys.readouterr().err


def test_the_papers_data_sets_are_read_from_files_in_their_formats(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHVISION_DATA", str(tmp_path))
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(256, size=(2, 3, 32, 32), dtype=np.uint8)
    (raw := tmp_path / "MNIST/raw").mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4i", 2051, 2, 32, 32) + pixels[:, 0].tobytes()
        (raw / f"{part}-images-idx3-ubyte").write_bytes(images)
        (raw / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2i2B", 2049, 2, 7, 1))
    (cifar := tmp_path / "cifar-10-batches-py").mkdir()
    batch = {"data": pixels.reshape(2, -1), "labels": [7, 1], "label_names": []}
    for name in ("batches.meta", "test_batch", *(f"data_batch_{k}" for k in range(1, 6))):
        (cifar / name).write_bytes(pickle.dumps(batch))
    for name, channels in (("mnist", 1), ("cifar10", 3)):
        _, (x, y) = datasets.BY_NAME[name]()
        assert torch.equal(x, torch.tensor(pixels[:, :channels]) / 255)
        assert y.tolist() == [7, 1]
        assert training.network("cnn", x, 8, 2, batch_norm=True)(x).shape == (2, 10)


def test_tau_equals_scipys():
    gap = np.random.default_rng(0).normal(size=(2, 3, 2, 4))
    measure = gap + np.random.default_rng(1).normal(size=gap.shape)
    found = ranking.overall_tau(measure, gap)
    expected = np.mean(
        [stats.kendalltau(m, g).statistic for m, g in zip(measure, gap, strict=True)]
    )
    assert found.low < found.value == pytest.approx(expected)
    held = [stats.kendalltau(measure[s, ..., k], gap[s, ..., k]) for s, k in np.ndindex(2, 4)]
    assert ranking.overall_tau(measure, gap, 2).value == pytest.approx(np.mean(held, 0)[0])
    groups = np.ndindex(2, 2, 4)
    taus = [stats.kendalltau(measure[s, :, j, k], gap[s, :, j, k]).statistic for s, j, k in groups]
    assert ranking.factor_tau(measure, gap, 0).value == pytest.approx(np.mean(taus))


def test_the_interval_allows_for_what_the_models_of_a_seed_share():
    generator, missed = np.random.default_rng(0), 0
    for _ in range(30):
        shared, own = generator.normal(size=(2, 3, 2, 1)), generator.normal(size=(2, 3, 2, 12))
        found = ranking.factor_tau(*(2 * shared + own), 0)
        missed += not found.low <= 0 <= found.high
    assert missed <= 4
    with pytest.raises(ValueError, match="NaN"):
        ranking.overall_tau(own[0] * np.nan, own[1])


def test_a_measure_that_ignores_a_factor_scores_zero_on_it():
    gap = np.arange(12.0).reshape(1, 3, 4)
    measure = np.broadcast_to(np.array([1, 2, np.inf])[:, None], gap.shape)
    assert [ranking.factor_tau(measure, gap, k) for k in (0, 1)] == [(1, 1, 1), (0, 0, 0)]


def test_distance_along_a_circle_is_its_arc():
    angles = torch.arange(400) * math.pi / 200
    distances = torus.distances_along(torch.stack([angles.cos(), angles.sin()], 1))
    expected = [0, math.pi / 2, math.pi, math.pi / 2]
    assert distances[0, ::100].tolist() == pytest.approx(expected, rel=1e-4)
