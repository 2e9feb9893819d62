"""Both sides of each limit in the report."""

import copy
import re
import string

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from gengap_fast.reporting.votes import Doubts
from tests import zoo

PAIRS = ["Local elasticity", "Class sensitivity"]


@pytest.mark.parametrize("sizes", [(1000, 1000), (1001, 30), (30, 1001)])
def test_over_1000_examples_are_sampled_and_the_page_says_so(written, sizes):
    model, (train, test) = nn.Linear(4, 3), (zoo.labelled(size, 4) for size in sizes)
    page = written(model, train, test, sections=[*PAIRS, "Findings", "Bounds"])
    largest = float(gf.class_sensitivity(model, train, test).sup_beta)
    text, is_sampled = page.sections["Class sensitivity"], max(sizes) > 1000
    assert not page.left_out
    assert (f"sup β, is {largest:.3g}." in text) != is_sampled
    assert ("sup β is at least that" in text) == is_sampled
    assert ("sample of 1,000 of the 1,001" in text) == is_sampled
    assert ("on a sample" in page.sections["Findings"]) == is_sampled
    assert ("may be too low" in page.bounds["Uniform"][-1]) == is_sampled
    assert ("sample" in page.sections["Local elasticity"]) == (sizes[1] > 1000)


@pytest.mark.parametrize("most", [12, 200], ids=["by pairs", "by class sums"])
def test_sampled_examples_keep_their_classes(written, most):
    # A class's examples are all alike, so any sample has the same mean within classes.
    labels = torch.randint(2, (600,))
    model, data = nn.Linear(2, 2, bias=False), (3 * torch.eye(2)[labels], labels)
    page = written(model, data, data, max_examples=most, sections="Local elasticity")
    assert page.column("Pairs", "mean S_ker") == pytest.approx([2 * 3**2, 0])


def test_a_sample_that_lacks_classes_says_so(written):
    data = torch.randn(12, 4), torch.arange(12)
    page = written(nn.Linear(4, 12), data, data, max_examples=5, sections=PAIRS)
    assert all("only 5 of the 12 classes" in page.sections[title] for title in PAIRS)


@pytest.mark.parametrize("count", [30, 31])
def test_over_30_layers_are_folded(written, count):
    model, data = nn.Sequential(*(nn.Linear(3, 3) for _ in range(count))), zoo.labelled(3, 3)
    page = written(model, data, data, start=copy.deepcopy(model), sections="Distance by layer")
    assert page.folded == ["All 31 layers"] * (count > 30)
    assert len(page.column("All" if page.folded else "Each", "distance")) == count


@pytest.mark.parametrize("count", [20, 21, pytest.param(101, marks=pytest.mark.slow)])
def test_over_20_classes_are_folded(written, count):
    data = torch.randn(count, 2), torch.arange(count)
    page = written(nn.Linear(2, count), data, data, sections="Class sensitivity")
    assert page.folded == ["Each class"] * (count > 20)
    assert page.column("Each class", "test class", int) == list(range(count))


@pytest.mark.parametrize("parameters", [10**6, 10**6 + 1])
def test_pac_bayes_is_left_out_above_a_billion_parameters_times_examples(written, parameters):
    """Frozen zeros count as parameters, and change neither the bound nor what it costs."""
    layer, data = nn.Linear(4, 3), zoo.labelled(1000, 4)
    model = zoo.Net(lambda net, x: net.layer(x), layer=layer)
    model.zeros = nn.Parameter(torch.zeros(parameters - 15), requires_grad=False)
    page = written(model, data, data, sections="Bounds", curvature="identity", max_examples=9)
    value, verdict, _, note = page.bounds["PAC-Bayes"]
    assert (verdict == "left out") == ("is large" in note) == (parameters > 10**6)
    if parameters == 10**6:
        expected = gf.bounds.pac_bayes_bound(layer, data, samples=50).value
        assert float(value) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("length", [21, 22])
def test_a_class_name_of_over_21_characters_is_shortened_in_pictures_only(written, length):
    name, data = string.ascii_letters[:length], zoo.labelled(3, 2)
    options = {"class_names": [name, "y", "z"], "sections": "Class sensitivity"}
    page = written(nn.Linear(2, 3), data, data, **options)
    assert (name if length == 21 else "abcdefghij…mnopqrstuv") in page.pictures[0]
    assert page.column("Each class", "test class", str)[0] == name


@pytest.mark.parametrize("length", [240, 241])
def test_a_text_of_over_240_characters_loses_its_middle(written, length):
    text, model = "a" * 120 + "z" * (length - 120), nn.Linear(1, 2)
    data = {"text": [text] * 2, "label": torch.arange(2)}
    options = {"sections": "Worst test errors", "show_inputs": True}
    options["forward"] = lambda model, inputs: model(torch.ones(len(inputs["text"]), 1))
    page = written(model, data, data, **options)
    assert page.cards[0] == (text if length == 240 else "a" * 119 + "…" + "z" * 119)


@pytest.mark.parametrize("count", [3, 4])
def test_an_error_stands_beside_three_examples_of_each_sign(written, count):
    """With no curvature, the nearest are those whose inputs point most nearly its way."""
    angles = torch.linspace(1, 0.1, count).repeat(2)
    train = torch.stack([angles.cos(), angles.sin()], 1), torch.arange(2).repeat_interleave(count)
    model, test = nn.Linear(2, 2, bias=False), (torch.eye(2)[:1], torch.tensor([1]))
    nn.init.eye_(model.weight)
    page = written(model, train, test, curvature="identity", sections="Worst test errors")
    shown = [int(card.split()[1].strip(",:")) for card in page.cards if card.startswith("train")]
    assert shown == [last - k for last in (count - 1, 2 * count - 1) for k in range(3)]


@pytest.mark.parametrize("count", [3, 4])
def test_three_classes_and_three_pairs_are_named(written, count):
    """Classes 2k and 2k + 1 share an input, so they interfere, and the odd one is always wrong."""
    labels = torch.arange(2 * count).repeat(2)
    model, data = nn.Linear(count, 2 * count, bias=False), (torch.eye(count)[labels // 2], labels)
    model.weight.data = torch.eye(count).repeat_interleave(2, 0) * torch.tensor(
        [[9.0], [8]] * count
    )
    page = written(model, data, data, curvature="identity", sections="Findings")
    text = page.sections["Findings"]
    assert f"“1”, “3” and “5” carry {3 / count:.0%} of the test errors" in text
    pairs = re.findall(r"“(\d)” and “(\d)” interfere", text)
    assert len(set(pairs)) == len(pairs) == 3
    assert set(pairs) <= {(str(2 * k), str(2 * k + 1)) for k in range(count)}


@pytest.mark.parametrize("count", [1, 10, 11, 20, 21])
def test_10_doubtful_labels_are_named_and_20_listed(written, monkeypatch, count):
    data, worst = zoo.labelled(30 + count, 4), list(range(29 + count, 29, -1))
    found = Doubts(torch.tensor(worst), data[0][:, 0], data[0][:, 1], data[1])
    monkeypatch.setattr("gengap_fast.reporting.subject.doubts", lambda *_, **__: found)
    sections = ["Findings", "Doubtful labels"]
    page = written(nn.Linear(4, 3), data, zoo.labelled(9, 4), sections=sections)
    sentence = re.search(r"(training example|heck examples) .*", page.sections["Findings"])[0]
    assert list(map(int, re.findall(r"\d+", sentence))) == worst[:10]
    assert ("Most of all" in page.sections["Findings"]) == (count > 10)
    assert page.column("look wrong", "example", int) == worst[:20]
    assert any(f"first 20 of {count}" in caption for caption in page.tables) == (count > 20)


@pytest.mark.parametrize("count", [0, 6, 7])
def test_six_errors_are_shown(written, count):
    model, x = nn.Linear(4, 2), torch.randn(12, 4)
    data = x, (model(x).argmax(1) + (torch.arange(12) < count)) % 2
    page = written(model, data, data, sections="Worst test errors")
    assert sum(card.startswith("test") for card in page.cards) == min(count, 6)
    assert ("every test example right" in page.sections["Worst test errors"]) == (not count)


@pytest.mark.parametrize("count", [7, 8, 9])
def test_eight_influential_examples_are_listed(written, count):
    data = zoo.labelled(count, 4)
    page = written(nn.Linear(4, 3), data, data, sections="Most influential examples")
    assert len(page.column("Highest", "example")) == min(count, 8)


@pytest.mark.parametrize("kind", ["hessian", "ggn"])
def test_an_exact_curvature_that_max_memory_cannot_hold_is_refused_with_advice(written, kind):
    model, data = nn.Linear(205, 5), (torch.randn(21, 205), torch.arange(21) % 5)
    options = {"damping": 5.0, "sections": "Most influential examples", "max_memory": "2MB"}
    with pytest.raises(ValueError, match=r"1,030 parameters.*max_memory") as error:
        written(model, data, data, curvature=kind, **options)
    enough = {"max_memory": re.search('max_memory="(.*?)"', str(error.value))[1]}
    dense = written(model, data, data, curvature=kind, **options | enough)
    curvature = gf.fit_curvature(model, data, kind=kind, solver="iterative")
    iterative = written(model, data, data, curvature=curvature, **options)
    expected = pytest.approx(dense.column("Highest", "self-influence"), rel=2e-3)
    assert iterative.column("Highest", "self-influence") == expected


@pytest.mark.parametrize(
    ("features", "count", "section"),
    [(255, 21, "Doubtful labels"), (256, 20, "Doubtful labels"), (256, 21, "Summary")],
    ids=["1,024 parameters", "few solves", "no solves"],
)
def test_a_small_max_memory_serves_where_it_is_quick(written, features, count, section):
    data = torch.randn(count, features), torch.arange(count) % 4
    options = {"curvature": "ggn", "damping": 5.0, "max_memory": "2MB", "loss": F.cross_entropy}
    assert not written(nn.Linear(features, 4), data, data, sections=section, **options).left_out
