"""Planted copies and wrong labels are found, and `results` holds what the page shows."""

import copy

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gengap_fast as gf
from gengap_fast.data.nearest import nearest_rows
from tests import zoo
from tests.limits.problems import around
from tests.reporting.pages import Page

COPIES = {"sections": ["Findings", "Duplicates and leaks"], "curvature": "identity"}


@pytest.fixture
def audit(tmp_path):
    return lambda *args, **options: gf.report(*args, path=tmp_path / "r.html", **options)


def digits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return x.float() / 16, y


def pairs(found):
    return set(map(tuple, found.tolist()))


def test_copies_of_images_and_the_gap_without_them(audit):
    (x, y), model = digits(), nn.Linear(64, 10)
    train, test = (x[:1000].clone(), y[:1000].clone()), (x[1000:].clone(), y[1000:].clone())
    test[0][:60] = x[100:160] + 0.02 * torch.randn(60, 64) * (torch.arange(60) >= 20)[:, None]
    train[0][900:905] = x[:5]
    page = audit(model, train, test, **COPIES)
    planted, leaks = {(100 + k, k) for k in range(60)}, pairs(page.results["leaks"])
    assert len(leaks & planted) >= 58
    assert len(leaks - planted) <= 4
    assert pairs(page.results["duplicates"]) >= {(k, 900 + k) for k in range(5)}
    assert len(page.results["duplicates"]) <= 20

    is_kept = ~torch.isin(torch.arange(797), page.results["leaks"][:, 1])
    wrong = (model(test[0]).argmax(1) != test[1])[is_kept].double().mean()
    said = Page(page.path).sections["Findings"]
    assert f"{len(leaks)} of the 797 test examples have leaked" in said
    assert f"for 20 is exact. Without them, the model gets {wrong:.1%} of test wrong" in said
    assert all(sentence in said for sentence in page.results["findings"])
    assert "data:image/png" not in page.path.read_text("utf-8")


def test_copies_of_texts_under_other_padding(audit):
    ids, lengths = (torch.rand(500, 30) ** 3 * 900).long() + 1, torch.randint(20, 31, (500, 1))
    ids *= torch.arange(30) < lengths
    ids[400:440] = ids[:40]
    ids[400:440, 7] = 950
    labels, model = torch.arange(500) % 2, nn.EmbeddingBag(1000, 2)
    test = F.pad(ids[400:], (0, 4)), labels[400:]
    found = audit(model, (ids[:400], labels[:400]), test, **COPIES).results
    assert pairs(found["leaks"]) == {(k, k) for k in range(40)}
    assert found["duplicates"].shape == (0, 2)


def test_augmentation_is_not_taken_for_having_no_copies(audit):
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + torch.randn(6), y

    page = audit(nn.Linear(6, 3), Noisy(*(data := zoo.labelled(20, 6))), data, **COPIES)
    assert "train is augmented" in page.left_out["Duplicates and leaks"]
    assert page.results["leaks"] is None


def test_labels_that_the_last_layers_have_memorized(audit):
    x, truth = (part[:500] for part in digits())
    layers = (nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU())
    model = nn.Sequential(*(copy.deepcopy(own) for own in 3 * layers), nn.Linear(64, 10))
    y, optimizer = (
        gf.corrupt_labels(truth, 0.1),
        torch.optim.AdamW(model.parameters(), 0.01),
    )
    for _ in range(150):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    assert (model.eval()(x).argmax(1) == y).all()
    flagged = audit(model, (x, y), (x, y), sections="Doubtful labels").results["doubtful_labels"]
    assert (y != truth)[flagged].sum() >= max(0.8 * len(flagged), 0.5 * (y != truth).sum())


def test_a_copy_is_alike_in_all_its_inputs(audit):
    ids, prices, y = (
        torch.randint(900, (900, 12)),
        torch.randint(50, (900, 1)).float(),
        torch.ones(900),
    )
    ids[600:620, 1:], prices[600:620] = ids[:20, 1:], prices[:20]
    model = zoo.Net(lambda net, x: net.bag(x[0]) + x[1], bag=nn.EmbeddingBag(900, 2))
    sides = (((ids[rows], prices[rows]), y[rows].long()) for rows in (slice(600), slice(600, None)))
    found = audit(model, *sides, forward=lambda model, x: model(x), **COPIES).results
    assert pairs(found["leaks"]) == {(k, k) for k in range(20)}
    assert not len(found["duplicates"])


def test_copies_that_are_all_of_each_others_neighbours(audit):
    x, y = torch.randn(1200, 40), torch.arange(1200) % 2
    x[800:1020] = x[:20].repeat(11, 1) + 0.02 * torch.randn(220, 40)
    found = audit(nn.Linear(40, 2), (x[:1000], y[:1000]), (x[1000:], y[1000:]), **COPIES).results
    assert found["leaks"][:, 1].tolist() == [*range(20)]
    assert found["duplicates"][:, 1].tolist() == [*range(800, 1000)]


@pytest.mark.parametrize("width", [1, 2, 30])
def test_close_pairs_in_few_dimensions_are_chance(audit, width):
    sides = [(torch.randn(600, width).double(), torch.arange(600) % 2) for _ in range(2)]
    found = audit(nn.Linear(width, 2).double(), *sides, **COPIES).results
    assert len(found["leaks"]) + len(found["duplicates"]) <= 2


@pytest.mark.parametrize("count", around(4096))
def test_the_search_among_all_pairs_and_in_trees(count):
    rows = torch.randn(count, 20)
    rows[-300:] = rows[:300] + 0.02 * torch.randn(300, 20)
    distances, places = nearest_rows(rows, 3, 0.5)
    assert (places[-300:, 0] == torch.arange(300)).sum() >= 298
    torch.testing.assert_close(distances, (rows[:, None] - rows[places]).norm(dim=2))
    assert (places.sort(1).values.diff() > 0).all()


@pytest.mark.parametrize("count", around(4096))
def test_all_vote_or_a_sample(audit, count):
    truth = torch.arange(count) % 4
    x, y = torch.randn(count, 6) + 9 * torch.eye(4, 6)[truth], truth.clone()
    y[::50] = (y[::50] + 1) % 4
    found = audit(nn.Linear(6, 4), (x, y), (x[:9], y[:9]), sections="Doubtful labels").results
    assert sorted(found["label_doubts"].topk(82).indices.tolist()) == [*range(0, count, 50)]
    assert len(found["doubtful_labels"]) == pytest.approx(82, rel=0.1)
    assert found["leaks"] is None


def test_the_history_orders_the_labels_only_of_its_own_data(audit):
    x, truth = (part[:600] for part in digits())
    y = gf.corrupt_labels(truth, 0.1)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    monitor = gf.Monitor(model, optimizer := torch.optim.Adam(model.parameters(), 0.02))
    loader = monitor.track(DataLoader(TensorDataset(x, y), 100, True))
    for inputs, labels in (batch for _ in range(40) for batch in loader):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    options = {"sections": ["Doubtful labels", "Training history"]}
    alone = audit(model, loader, zoo.labelled(4, 64), **options).results
    page = audit(model, loader, zoo.labelled(4, 64), monitor=monitor, **options)
    flagged, losses = page.results["doubtful_labels"], monitor.examples.mean_loss
    torch.testing.assert_close(page.results["label_doubts"], alone["label_doubts"] * losses)
    assert (y != truth)[flagged].sum() >= 0.8 * max(len(flagged), (y != truth).sum())
    shown = Page(page.path).column("look wrong", "mean loss in training")
    assert shown == pytest.approx(losses[flagged[: len(shown)]].tolist(), rel=1e-2)
    assert page.results["run_findings"] == monitor.findings
    with pytest.warns(UserWarning, match="in another order"):
        page = audit(model, (x.flip(0), y.flip(0)), (x, y), monitor=monitor, **options)
    assert "examples" not in page.results
