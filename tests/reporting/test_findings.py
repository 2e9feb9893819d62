"""What a report says of data whose faults were planted."""

import re

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from tests import zoo
from tests.curvature.test_language_models import tiny_gpt2
from tests.ecosystems.test_completions import tokenizer

NAMES = ["ant", "bee", "cat", "dog", "wasp", "fox"]
WRONG = [3, 50, 101, 222, 317, 404, 455, 590]


def planted(steps, has_faults=True):
    """Bees and wasps are nearly alike, and some labels are wrong."""
    centres = 1.2 * torch.randn(6, 20)
    if has_faults:
        centres[4] = centres[1] + 0.35 * torch.randn(20)
    labels = torch.arange(900) % 6
    x, y = centres[labels] + torch.randn(900, 20), labels.clone()
    if has_faults:
        y[WRONG] = (y[WRONG] + 2) % 6
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 6))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:600]), y[:600]).backward()
        optimizer.step()
    return model, (x[:600], y[:600]), (x[600:], y[600:])


@pytest.mark.parametrize("steps", [40, 600], ids=["half fitted", "memorized"])
def test_the_findings_name_the_wrong_labels_and_the_confusable_classes(steps, written):
    model, train, (x, y) = planted(steps)
    page = written(
        model, train, (x, y), class_names=NAMES, sections=["doubtful labels", "Findings"]
    )
    assert list(page.sections) == ["Findings", "Doubtful labels"]
    text = page.sections["Findings"]
    assert f"gets {100 * (model(x).argmax(1) != y).double().mean():.1f}% of test wrong" in text
    assert set(re.findall("“(.*?)”", text)) == {"bee", "wasp"}
    assert "Classes “bee” and “wasp” interfere" in text
    assert re.search("“(bee|wasp)” carr", text)
    named = list(map(int, re.findall(r"\d+", text.rpartition("heck examples")[2])))
    assert len(set(named) & set(WRONG)) >= 7
    assert page.column("look wrong", "example", int)[: len(named)] == named


def test_clean_data_gets_no_alarm(written):
    text = written(*planted(40, False), sections="Findings").sections["Findings"]
    assert "may be chance" in text
    assert "No training label stands out" in text
    assert "carr" not in text.replace("No class carries", "")


def test_each_error_stands_beside_its_nearest_training_examples(written):
    model, train, (x, y) = planted(40)
    page = written(model, train, (x, y), sections="Worst test errors")
    losses = F.cross_entropy(model(x), y, reduction="none") * (model(x).argmax(1) != y)
    assert len(page.cards) == 6 * 7
    for number, row in enumerate(losses.topk(6).indices.tolist()):
        cosines = gf.influence_scores(
            model, train, (x[row : row + 1], y[row : row + 1]), normalize=True
        )
        rows = [i for sign in (-1, 1) for i in (sign * cosines[:, 0]).topk(3).indices.tolist()]
        shown = [" ".join(card.split()[:2]) for card in page.cards[7 * number :][:7]]
        assert shown == [f"test {row}", *(f"train {i}" for i in rows)]


def test_text_is_shown_only_when_asked_for_and_stays_text(written):
    texts = [f"<b>secret {k}</b> & {{{{ 7*7 }}}}" for k in range(12)]
    model, labels = nn.Embedding(12, 2), torch.arange(12) % 2

    def forward(model, inputs):
        numbers = torch.tensor([texts.index(text) // 3 for text in inputs["text"]])
        return model(numbers)

    data = {"text": texts, "label": labels}
    with pytest.warns(UserWarning, match="diagonal"):
        hidden, shown = (
            written(
                model,
                data,
                data,
                forward=forward,
                sections="Worst test errors",
                show_inputs=is_shown,
            )
            for is_shown in (False, True)
        )
    assert "secret" not in str((hidden.cards, hidden.tables))
    assert shown.cards[0] in texts
    assert "b" not in shown.tags


def test_token_ids_need_a_tokenizer(written):
    ids = torch.randint(4, (9, 3))
    arguments, options = (
        [tiny_gpt2(), *[{"input_ids": ids, "labels": ids}] * 2],
        {"sections": "Worst test errors", "show_inputs": True},
    )
    assert "pass tokenizer=" in written(*arguments, **options).sections["Worst test errors"]
    page = written(*arguments, tokenizer=tokenizer(), **options)
    assert page.cards[0] == tokenizer().decode(ids[int(page.cards[1].split()[1])])


@pytest.mark.parametrize("is_fitted", [False, True])
def test_another_curvature(is_fitted, written):
    model, data = zoo.mlp(), zoo.labelled(20, 6)
    options = {"curvature": "identity", "params": "4.*"}
    if is_fitted:
        options = {"curvature": gf.fit_curvature(model, data, kind="ggn", params="4.*")}
    expected = gf.self_influence(model, data, **options).topk(8).values.tolist()
    page = written(model.requires_grad_(False), data, data, **options)
    assert page.column("Highest", "self-influence") == pytest.approx(expected, rel=1e-3)
    assert "EK-FAC" not in "".join(page.sections.values())


def test_bounds_that_say_nothing_are_folded(written):
    page = written(zoo.mlp(), *[zoo.labelled(20, 6)] * 2, sections="Bounds")
    (caption,) = page.folded
    assert {row[2] for row in page.tables[caption][1:]} == {"vacuous", "left out"}
    assert not {row[2] for row in page.tables.get("Upper bounds", [])} & {"vacuous", "left out"}


def test_the_monitors_probes_are_drawn(written):
    model, (x, y) = nn.Linear(4, 3), zoo.labelled(9, 4)
    probes = {
        r"$\no{$": lambda m: m.weight.norm(),
        "many": lambda m: {"a": 1.0, "matrix": m.weight},
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gf.Monitor(model, optimizer, probes=probes, probe_every=2, reference="start") as monitor:
        for _ in range(5):
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    for ax in None, plt.figure().add_axes((0.1, 0.1, 0.5, 0.8)):
        (figure := monitor.plot(ax).figure).canvas.draw()
        (norms,) = (one for one in figure.axes if one.get_title("left") == r"$\no{$")
        expected = [[step, float(value)] for step, value in monitor.probe_history[r"$\no{$"]]
        assert norms.lines[0].get_xydata().tolist() == expected
    plt.close("all")
    page = written(model, (x, y), (x, y), monitor=monitor, sections="Training history")
    assert {r"$\no{$", "many/a"} <= set(page.pictures[0])


def test_a_regressions_wrong_targets_have_the_highest_self_influence_and_no_finding(written):
    x, model = torch.randn(300, 5), nn.Linear(5, 1)
    y = model(x).detach() + 0.05 * torch.randn(300, 1)
    y[:3] += 3
    page = written(model, (x, y), (x, y), loss=F.mse_loss)
    assert "label" not in page.sections["Findings"]
    assert sorted(page.column("Highest", "example", int)[:3]) == [0, 1, 2]


def test_a_tokenizers_name_is_refused_at_once(written):
    with pytest.raises(TypeError, match="tokenizer itself"):
        written(None, None, None, tokenizer="gpt2")
