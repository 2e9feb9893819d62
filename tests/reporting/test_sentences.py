"""A report's sentences are true of its numbers."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from gengap_fast.metrics.sensitivity import sensitivity_of
from tests import zoo


def reader(classes):
    """A model that predicts the class that its input names."""
    model = nn.Linear(classes, classes, bias=False)
    nn.init.eye_(model.weight)
    return model


def with_errors(*counts):
    """Data for `reader`, from each class's (errors, examples). An error is for the next class."""
    labels = torch.cat([torch.full((n,), label) for label, (_, n) in enumerate(counts)])
    is_wrong = torch.cat([torch.arange(n) < wrong for wrong, n in counts])
    return torch.eye(len(counts))[(labels + is_wrong) % len(counts)], labels


@pytest.mark.parametrize(
    ("train", "test", "said"),
    [
        # The gap is 60 − 20 errors in 300.
        (
            [(0, 100), (0, 100), (20, 100)],
            [(60, 100), (0, 100), (0, 100)],
            "“0” carries 150% of the gap, with 33% of the test examples. Of those, 60 of 100 are "
            "wrong. The other classes together narrow the gap.",
        ),
        # It is 50/200 − 10/400, of which class 0 has 40/200 − 10/400.
        (
            [(10, 20), (0, 190), (0, 190)],
            [(40, 80), (5, 60), (5, 60)],
            "“0” carries 78% of the gap, with 40% of",
        ),
        (
            [(0, 100), (9, 100), (10, 100)],
            [(15, 100), (5, 100), (0, 100)],
            "“0” carries 75% of the test errors",
        ),
        ([(0, 100)] * 3, [(20, 100), (15, 100), (10, 100)], "No class carries 1.5 times its share"),
        ([(0, 9)] * 3, [(2, 2), (0, 300), (0, 300)], "with 0.3% of the test examples"),
        ([(0, 9)] * 8, [(9, 9)] * 4 + [(0, 9)] * 4, "“0”, “1” and “2” carry 75% of the gap"),
        ([(1, 3000), (0, 9)], [(0, 9), (0, 9)], "0.0% of test wrong and 0.03% of train"),
    ],
)
def test_shares_of_the_gap(written, train, test, said):
    sides = with_errors(*train), with_errors(*test)
    page = written(reader(len(train)), *sides, curvature="identity", sections="Findings")
    assert said in page.sections["Findings"]


def test_one_error_is_laid_on_no_class(written):
    sides = with_errors(*[(0, 9)] * 3), with_errors((1, 9), (0, 9), (0, 9))
    assert "carr" not in written(reader(3), *sides, sections="Findings").sections["Findings"]


@pytest.mark.parametrize("confused", [0, 1, 3, 4])
def test_the_pairs_that_interfere_are_chosen_among_the_confused(written, monkeypatch, confused):
    # The four strongest pairs are never confused. Each pair sways one way only.
    matrix = torch.zeros(10, 10)
    matrix[0, 3:7], matrix[range(4), range(1, 5)] = 9, 6.75
    monkeypatch.setattr(
        "gengap_fast.reporting.subject.sensitivity_of",
        lambda *args, **named: replace(sensitivity_of(*args, **named), matrix=matrix),
    )
    data = with_errors(*[(1, 2)] * confused, *[(0, 2)] * (10 - confused))
    text = written(reader(10), data, data, sections="Findings").sections["Findings"]
    ratio = 6.75 / (matrix.sum() / 45)
    assert text.count(f"{ratio:.1f} times as much as in the mean pair") == min(confused, 3)
    assert text.count(f"in 1 of the {confused} test errors") == min(confused, 3)
    assert ("No two classes" in text) == (not confused)


def test_a_falling_zeta_is_not_called_stable(written):
    model, (x, y) = zoo.mlp(), zoo.labelled(30, 6)
    optimizer, losses = torch.optim.Adam(model.parameters(), 3.0), []
    with gf.Monitor(model, optimizer) as monitor:
        for _ in range(6):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x), y))
            losses[-1].backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    assert losses[-1] > losses[0]
    assert monitor.history["zeta"][-1] < monitor.history["zeta"][0]
    page = written(model, (x, y), (x, y), monitor=monitor, sections="Training history")
    for part in "not hold for Adam", "after any clipping", "can fall in a run that diverges":
        assert part in page.sections["Training history"]


@pytest.mark.parametrize("kind", ["identity", "ekfac"])
def test_only_a_curvature_has_a_damping(written, kind):
    data, title = zoo.labelled(9, 4), "Most influential examples"
    page = written(nn.Linear(4, 3), data, data, curvature=kind, sections=title)
    assert ("damping" in page.sections[title]) == (kind == "ekfac")


def test_findings_without_a_loss_give_the_reason(written):
    data = torch.randn(9, 4), torch.randn(9, 1)
    with pytest.warns(UserWarning, match="no loss on"):
        page = written(nn.Linear(4, 1), data, data, sections="Findings")
    assert "Pass one, such as loss=" in page.left_out["Findings"]
