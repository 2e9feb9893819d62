import copy
from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import ttest_ind
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import gengap_fast as gf
from tests import zoo
from tests.reporting.pages import Page

FROM_WEIGHTS = ("Stability", "Spectral", "VC", "PAC-Bayes")


def about(values):
    """To the four digits that the page prints."""
    return pytest.approx([float(value) for value in values], rel=1e-3)


def trained(model, train):
    start, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with gf.Monitor(model, optimizer) as monitor:
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(train[0]), train[1]).backward()
            optimizer.step()
    return {"start": start, "monitor": monitor, "train_batch_size": len(train[0])}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))


def test_its_numbers_are_those_of_the_calls_and_the_model_is_left_alone(written):
    model, train, test = network(), zoo.labelled(40, 1, 2, 2), zoo.labelled(21, 1, 2, 2)
    run = trained(model, train)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    page = written(model, DataLoader(TensorDataset(*train), 8, True), test, damping=0.1, **run)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert (page.left_out, len(page.pictures), model.training) == ({}, 4, True)
    assert all(address.startswith(("data:", "#")) for address in page.addresses)

    sides = [(model(x).detach(), y) for x, y in (train, test)]
    losses = [F.cross_entropy(*side) for side in sides]
    assert page.column("parameters", "loss") == about([*losses, losses[1] - losses[0]])
    errors = [(logits.argmax(1) != y).double().mean() for logits, y in sides]
    assert page.column("parameters", "error") == about([*errors, errors[1] - errors[0]])
    geometry = gf.layer_geometry(run["start"], model)
    assert page.column("Each layer", "distance") == about(geometry.distance)
    assert page.column("Each layer", "norm at the start") == about(geometry.norm_a)
    similarity, same = gf.kernelized_similarity(model, test), test[1][:, None] == test[1]
    means = similarity[same & ~torch.eye(21, dtype=bool)].mean(), similarity[~same].mean()
    assert page.column("Pairs", "mean S_ker") == about(means)

    scores, sizes = (
        gf.influence_scores(model, train, test, curvature=kind, damping=0.1)
        for kind in ("ekfac", "kernel")
    )
    cells = [
        [sizes[train[1] == a][:, test[1] == b].abs().mean() for a in range(3)] for b in range(3)
    ]
    assert page.column("Each class", "from itself") == about(torch.tensor(cells).diagonal())
    rivals = torch.tensor(cells).fill_diagonal_(0).argmax(1)
    assert page.column("Each class", "strongest other", int) == rivals.tolist()
    helpful, harmful = scores.mean(1).topk(8), scores.mean(1).topk(8, largest=False)
    assert page.column("helpful", "example", int) == helpful.indices.tolist()
    assert page.column("harmful", "mean score") == about(harmful.values)
    assert page.column("harmful", "label", int) == train[1][harmful.indices].tolist()
    shares = [
        labels.bincount(minlength=3) / len(labels) for labels in (train[1], sides[1][0].argmax(1))
    ]
    assert (
        f"variation is {(shares[0] - shares[1]).abs().sum() / 2:.3g}."
        in page.sections["Calibration of class shares"]
    )
    bounds = [
        gf.monitored_bound(run["monitor"], train, batch_size=40),
        gf.bounds.spectral_margin_bound(model, train, start=run["start"], margin=1),
        gf.bounds.vc_bound(model, train),
    ]
    *shown, noisy = (page.bounds[name] for name in FROM_WEIGHTS)
    assert [float(row[0]) for row in shown] == about(bounds)
    assert gf.bounds.pac_bayes_bound(model, train, start=run["start"], samples=50).vacuous
    assert list(noisy[:2]) == ["–", "vacuous"]


def test_a_pac_bayes_bound_that_says_something_is_that_of_the_call(written):
    model, x = nn.Linear(1, 2, bias=False), torch.tensor([[1.0], [-1.0]]).repeat(200, 1)
    model.weight.data = torch.tensor([[-1.0], [1.0]])
    data = x, (x[:, 0] > 0).long()
    bound = gf.bounds.pac_bayes_bound(model, data, samples=50)
    assert not bound.vacuous
    assert [float(written(model, data, data).bounds[FROM_WEIGHTS[-1]][0])] == about([bound])


def test_names_stay_text(written):
    names = ["<script>a</script>", r"$\no{$ 猫🐈" + "\u200c\xa0", "]]>&amp;\"'\x00\n\udc80"]
    shown = [*names[:2], r"]]>&amp;" + "\"'" + r"\x00\n\udc80"]
    layer = "<img src=x onerror=y>{{ 7*7 }}"
    model, data = nn.Sequential(OrderedDict({layer: nn.Linear(4, 3)})), zoo.labelled(9, 4)
    page = written(model, data, data, class_names=names, **trained(model, data))
    assert (page.left_out, "script" in page.tags, "x" in page.addresses) == ({}, False, False)
    assert page.column("Each layer", "layer", str) == [f"{layer}.weight"]
    assert page.column("Each class", "test class", str) == shown
    assert all(set(shown) <= set(texts) for texts in page.pictures[1:])


@pytest.mark.slow
def test_each_of_100_classes_and_150_layers_is_named(written, monkeypatch):
    monkeypatch.setattr("gengap_fast.reporting.bounds_section._MOST_NOISY_WORK", 1000)
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(149)), nn.Linear(2, 100))
    data, names = (torch.randn(100, 2), torch.arange(100)), [f"kind {c}" for c in range(100)]
    options = {"class_names": names, "start": copy.deepcopy(model), "params": "149.*"}
    page = written(model.append(nn.Tanh()), data, data, **options)
    assert page.column("All 150", "layer", str) == [f"{layer}.weight" for layer in range(150)]
    assert [set(names) <= set(texts) for texts in page.pictures] == [False, True, True, True]
    assert "is large" in page.bounds["PAC-Bayes"][-1]


class Counted(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.read = x, y, []

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        self.read.append(index)
        return self.x[index], self.y[index]


def test_only_pairs_are_sampled(written):
    model, train, test = nn.Linear(4, 3), zoo.labelled(300, 4), zoo.labelled(90, 4)
    run = trained(model, train)
    whole, page = (written(model, train, test, max_examples=n, **run) for n in (300, 20))
    for title in ("Summary", "Most influential examples", "Calibration of class shares"):
        assert page.sections[title] == whole.sections[title]
    assert all(page.bounds[name] == whole.bounds[name] for name in FROM_WEIGHTS)
    helpful = gf.mean_influence(model, train, test).topk(8)
    assert page.column("helpful", "example", int) == helpful.indices.tolist()
    assert page.column("helpful", "mean score") == about(helpful.values)
    assert "sample of 20 of the 300 examples of train" in page.sections["Class sensitivity"]
    assert "sample of 20 of the 90 examples of test" in page.sections["Local elasticity"]
    assert "sample" not in whole.sections["Class sensitivity"]
    expected = whole.column("Each class", "from itself")
    assert page.column("Each class", "from itself") == pytest.approx(expected, rel=0.7)
    assert "rank examples, and do not give the size" in page.sections["Most influential examples"]
    assert "come from the kernel, calibrated on" in page.sections["Class sensitivity"]


def test_the_gap_has_a_95_percent_interval(written):
    # Newcombe's own example: 56 of 70 against 48 of 80 gives 0.0524 to 0.3339.
    def side(wrong, count):
        return torch.rand(count, 1) + 0.1, (torch.arange(count) >= wrong).long()

    model, train, test = nn.Linear(1, 1, bias=False), side(48, 80), side(56, 70)
    nn.init.ones_(model.weight)
    page = written(model, train, test, max_examples=5)
    losses = [
        F.binary_cross_entropy_with_logits(model(x)[:, 0], y.float(), reduction="none").detach()
        for x, y in (test, train)
    ]
    low, high = ttest_ind(*losses, equal_var=False).confidence_interval()
    assert page.column("95%", "from") == about([low, 0.05243])
    assert page.column("95%", "to") == about([high, 0.3339])


def test_inputs_are_shown_only_when_asked_for(written):
    model, data = network(), zoo.labelled(12, 1, 2, 2)
    for options in ({}, {"show_inputs": True}):
        addresses = written(model, data, data, **options).addresses
        assert any(address.startswith("data:image/png") for address in addresses) == bool(options)


def test_it_asks_only_for_what_would_help(written):
    class Residual(nn.Sequential):
        def forward(self, x):
            return self[1](x + self[0](x).relu())

    data = zoo.labelled(30, 4)
    page = written(Residual(nn.Linear(4, 4), nn.Linear(4, 3)), data, data)
    assert "monitor=" not in page.bounds["Stability"][-1]
    model = nn.Linear(4, 3)
    assert "monitor=" in written(model, data, data).bounds["Stability"][-1]
    page = written(model, data, data, max_examples=5, **trained(model, data))
    assert page.bounds["Stability"][1] != "left out"
    data = data[0], torch.randn(30, 3)
    page = written(model, data, data, loss=F.l1_loss)
    curvature = gf.fit_curvature(model, data, fisher="empirical", loss=F.l1_loss)
    expected = gf.self_influence(model, data, curvature=curvature, loss=F.l1_loss).topk(8)
    assert page.column("Highest", "self-influence") == about(expected.values)


def test_a_regression_gets_what_applies(written):
    model, data = nn.Linear(4, 1), (torch.randn(20, 4), torch.randint(2, (20, 1)).float())
    page = written(model, data, data, loss=F.mse_loss)
    assert page.sections.keys() - page.left_out.keys() == {
        "Findings",
        "Summary",
        "Duplicates and leaks",
        "Worst test errors",
        "Most influential examples",
    }
    assert "needs a classifier" in page.left_out["Calibration of class shares"]
    assert "start=" in page.left_out["Distance by layer"]
    with pytest.warns(UserWarning, match="no loss on"):
        page = written(model, data, data, start=copy.deepcopy(model))
    assert "loss=" in page.left_out["Most influential examples"]
    assert "Distance by layer" not in page.left_out


def test_one_output_is_a_logit_only_under_a_classifiers_loss(written):
    model, (x, y) = nn.Linear(4, 1), (torch.randn(20, 4), torch.arange(20) % 2)
    page = written(model, (x, y), (x, y), loss=lambda out, t: (out[:, 0] - t).square().mean())
    assert page.column("parameters", "error", str) == ["–"] * 3
    data, twin = (x, y[:, None].float()), nn.Linear(4, 2)
    page = written(model, data, data, loss=nn.BCEWithLogitsLoss())
    assert page.column("parameters", "error")[0] == pytest.approx(
        ((model(x)[:, 0] > 0) != y).double().mean()
    )
    assert [name for name, row in page.bounds.items() if row[1] == "left out"] == ["Stability"]
    # A linear head's margin has twice the squared gradient with two logits.
    twice = written(twin, (x, y), (x, y)).column("Pairs", "mean S_ker")
    assert page.column("Pairs", "mean S_ker") == about(value / 2 for value in twice)


def test_a_frozen_model_with_a_new_head_and_augmented_data(tmp_path):
    class Augmented(Counted):
        def __getitem__(self, index):
            return self.x[index] + torch.randn(1, 2, 2), self.y[index]

    model, start, data = (
        network().requires_grad_(False),
        network(),
        Augmented(*zoo.labelled(9, 1, 2, 2)),
    )
    start[3] = nn.Linear(8, 5)
    names = pd.Series(
        {2: "two", 0: "Aircraft Boeing 737 passenger", 1: "Aircraft Boeing 747 passenger"}
    )
    options = {"start": start, "layers": "1.weight", "class_names": names}
    first = gf.report(model, data, data, path=tmp_path / "a.html", **options)
    torch.rand(1)
    second = gf.report(model, data, data, path=tmp_path / "b.html", **options)
    assert first.path.read_bytes() == second.path.read_bytes()
    assert list(first.to_dict()["left_out"]) == ["Duplicates and leaks", "Training history"]
    page = Page(first.path)
    assert page.column("Each class", "test class", str) == names.sort_index().tolist()
    assert "Aircraft B… passenger (1)" in page.pictures[0]
    assert not any(address.startswith("data:image/png") for address in page.addresses)


def test_nan_gives_no_error_rate(written):
    (x, y), model = zoo.labelled(9, 4), nn.Linear(4, 3)
    with pytest.warns(UserWarning, match="not finite for example 5 of test"):
        page = written(model, (x, y), (x.index_fill(0, torch.tensor(5), torch.nan), y))
    assert page.column("parameters", "error", str)[1:] == ["–"] * 2
    assert "not finite" in page.left_out["Calibration of class shares"]


def test_a_probability_is_read_at_one_half(written):
    model, x = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid()), torch.tensor([[-2.0], [-1], [1], [2]])
    model.load_state_dict({"0.weight": torch.ones(1, 1), "0.bias": torch.zeros(1)})
    data = x, torch.tensor([[0.0], [0], [0], [1]])
    assert written(model, data, data, loss=nn.BCELoss()).column("parameters", "error") == [
        0.25,
        0.25,
        0,
    ]


@pytest.mark.parametrize(
    ("name", "bug", "kind"),
    [
        ("class_sections.class_similarity", lambda *a, **k: 1 / 0, ZeroDivisionError),
        ("class_sections.class_similarity", lambda *a, **k: int("x"), ValueError),
        ("bounds_section.sensitivity_bounds", lambda *a, **k: [].index(1), ValueError),
    ],
)
def test_a_bug_is_raised_once_the_rest_is_written(tmp_path, monkeypatch, name, bug, kind):
    monkeypatch.setattr(f"gengap_fast.reporting.{name}", bug)
    model, data = nn.Sequential(nn.Linear(6, 4), nn.GELU(), nn.Linear(4, 3)), zoo.labelled(9, 6)
    with pytest.raises(kind, match="The rest is in"):
        gf.report(model, data, data, path=tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.left_out.keys() == {"Distance by layer", "Training history"}
    assert f"unexpected {kind.__name__}" in (tmp_path / "r.html").read_text()
    assert [row[1] for row in page.bounds.values()].count("left out") == 3


def test_it_overwrites_none_of_its_inputs(tmp_path):
    model, (x, y) = nn.Linear(4, 3), zoo.labelled(9, 4)
    (folder := tmp_path / "start").mkdir()
    torch.save(nn.Linear(4, 3).state_dict(), weights := folder / "pytorch_model.bin")
    (tmp_path / "link.html").symlink_to(weights)
    np.save(tmp_path / "x.npy", x)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    monitor = gf.Monitor(model, optimizer, log=tmp_path / "log")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    data = np.load(tmp_path / "x.npy", mmap_mode="r"), y
    for path in before:
        with pytest.raises(ValueError, match="would destroy it"):
            gf.report(model, data, data, path=path, start=folder, monitor=monitor)
    with pytest.raises(ValueError, match="holds the reference"):
        gf.Monitor(model, optimizer, reference=folder, log=weights)
    assert len(before) == 4
    assert before == {path: path.read_bytes() for path in before}
    for _ in range(2):
        gf.report(model, data, data, path=folder / "report.html", start=folder)


def test_a_failed_write_leaves_the_earlier_report(tmp_path, full_disk):
    (path := tmp_path / "r.html").write_text("earlier")
    with full_disk(1000), pytest.raises(OSError, match="intact"):
        gf.report(
            nn.Linear(4, 1), *[(torch.ones(3, 4), torch.ones(3, 1))] * 2, path=path, loss=F.mse_loss
        )
    assert (path.read_text(), list(tmp_path.iterdir())) == ("earlier", [path])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"path": "."}, "is a folder"),
        (lambda model: {"start": model.state_dict()}, "moved with training"),
        (lambda model: {"start": nn.Linear(5, 3)}, "has shape"),
        (
            lambda model: {"monitor": trained(nn.Linear(4, 3), zoo.labelled(3, 4))["monitor"]},
            "another model",
        ),
        (lambda model: {"class_names": ["a", "b"]}, "no name for the label 2"),
        (lambda model: {"class_names": "abc"}, "list of names"),
        (lambda model: {"class_names": {"0": "a"}}, "integer label"),
        (lambda model: {"sections": ["Summary", "Sums"]}, "has 'Sums'.*'Findings'"),
        (lambda model: {"curvature": "newton"}, "curvature is 'newton'"),
        (
            lambda model: {"curvature": gf.fit_curvature(nn.Linear(4, 3), zoo.labelled(3, 4))},
            "other weights",
        ),
        (lambda model: {"max_examples": 1}, "at least 2"),
        (lambda model: {"test": torch.ones(0, 4)}, "test is empty"),
    ],
)
def test_a_mistake_in_the_call_raises_and_writes_nothing(tmp_path, change, message):
    model, data = nn.Linear(4, 3), zoo.labelled(9, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        gf.report(model, data, **{"test": data, "path": tmp_path / "r.html"} | change(model))
    assert not list(tmp_path.iterdir())


def _recurrent():
    return zoo.Net(
        lambda net, x: net.head(net.cell(x)[0][:, -1]), cell=nn.GRU(4, 4, batch_first=True)
    )


def _routed():
    def run(net, x):
        chosen = net.gate(x)[..., 0] > 0
        return net.head(
            x.masked_scatter(chosen[..., None], net.expert(x[chosen]) * x[chosen]).mean(1)
        )

    return zoo.Net(run, gate=nn.Linear(4, 1), expert=nn.Linear(4, 4))


@pytest.mark.parametrize("build", [_recurrent, _routed])
def test_a_recurrent_or_routed_model_is_no_chain_and_gets_its_report(build, written):
    model, data = build(), zoo.labelled(30, 9, 4)
    model.head = nn.Linear(4, 3)
    assert written(model, data, data).bounds["Stability"][1] == "left out"
    with pytest.raises(ValueError, match="not a homogeneous chain"):
        gf.normalized_loss(model, data)
