"""Each sentence about a run is true of numbers that were noted by hand."""

import re

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gengap_fast as gf
from gengap_fast.training.findings import run_findings
from tests.oracles import layer_distance, loop_gradients
from tests.tracking.runs import ByHand


def numbers_in(sentences, opening):
    (sentence,) = (own for own in sentences if own.startswith(opening))
    return [float(n.replace(",", "")) for n in re.findall(r"\d[\d,]*(?:\.\d+)?", sentence)]


def test_a_run_that_overfits():
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x, y = x.double() / 16, gf.corrupt_labels(y, 0.3)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)).double()
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    monitor = gf.Monitor(model, optimizer, turn=True, probe_every=20)
    loader = monitor.track(DataLoader(TensorDataset(x[:90], y[:90]), 30), validation=(x, y))
    hand, losses, turns, moments = ByHand(90), {}, [], []
    for step, (inputs, labels) in enumerate(batch for _ in range(40) for batch in loader):
        if step % 20 == 0:
            losses[step] = F.cross_entropy(model(x), y).item()
            rows = torch.cat([*loop_gradients(model, inputs, labels).values()], 1)
            square = rows.square().sum(1).mean()
            moments.append([(rows.sum(0).square().sum() - 30 * square) / (30 * 29), square])
        optimizer.zero_grad()
        hand.note(step, range(step % 3 * 30, step % 3 * 30 + 30), output := model(inputs), labels)
        F.cross_entropy(output, labels).backward()
        before = [model[k].weight.detach().clone() for k in (0, 2)]
        optimizer.step()
        turns.append([*map(layer_distance, before, (model[0].weight, model[2].weight))])
    hand.check(examples := monitor.examples)
    said, lowest, turns = monitor.findings, min(losses, key=losses.get), torch.tensor(turns)

    expected = [lowest, losses[lowest], losses[100], 100]
    assert numbers_in(said, "The validation loss turned") == pytest.approx(expected, rel=6e-3)
    counts = (examples.learned_at < 0).sum(), (examples.learned_at > lowest).sum()
    assert numbers_in(said, "Of the 90") == [90, *counts, lowest]
    assert numbers_in(said, "Of the examples")[0] == examples.forgotten.count_nonzero()
    for layer, own in zip("02", turns.T, strict=True):
        assert f"{layer}.weight ({own[lowest:].sum() / own.sum():.0%})" in said[-2]
    signal, square = torch.tensor(moments[3:]).sum(0).tolist()
    scale = [round(square / signal - 1)] if signal > 0 else []
    assert numbers_in(said, "Over") == [3, 60, 100, *scale, 30]

    figure = monitor.plot().figure
    assert said[0] in " ".join(figure.axes[-1].texts[0].get_text().split())
    assert list(figure.axes[0].lines[0].get_xdata()) == [lowest] * 2
    points = examples.plot().collections[0].get_offsets()
    assert points[:, 1].tolist() == examples.mean_loss.tolist()


def said_of(losses=(), learned=None, labels=None, forgotten=None, noises=()):
    examples = None
    if learned is not None:
        ones = torch.ones(len(learned))
        columns = map(torch.tensor, (learned, forgotten or [0] * len(learned), labels))
        examples = gf.ExampleHistory(2 * ones.long(), ones, ones, *columns)
    results = [gf.GradientNoise(*own, 0, 0, [], None, None) for own in noises]
    probes = {"loss": [*enumerate(losses)], "gradient_noise": [*enumerate(results)]}
    sizes = dict.fromkeys(range(len(noises)), 32)
    return " ".join(run_findings(probes, examples, torch.zeros(0), {}, sizes, None).sentences)


@pytest.mark.parametrize(
    ("losses", "text"),
    [
        ([3, 2, 2.09], "has not turned: at step 2 it was 2.09"),
        ([3, 2, 2.11], "turned: it was lowest at step 1, at 2, and had risen to 2.11 by step 2."),
        ([0, -2, -1.8], "turned: it was lowest at step 1"),
    ],
)
def test_when_the_validation_loss_counts_as_turned(losses, text):
    assert text in said_of(losses)
    assert not said_of(losses[:1])


@pytest.mark.parametrize(
    ("step", "size", "text"),
    [(20, 5, None), (21, 4, None), (21, 5, "step 21"), (-1, 5, "not yet so")],
)
def test_when_a_class_counts_as_late(step, size, text):
    said = said_of(learned=[10] * 9 + [step] * size, labels=[0] * 9 + [7] * size)
    assert (f"step 10. That was {text} for class “7”." in said) == ("Half" in said) == bool(text)
    assert "No example was forgotten." in said


def test_forgetting_and_the_noise_scale():
    said = said_of(learned=[1] * 4, labels=[0, 1, 1, 0], forgotten=[0, 1, 3, 0])
    assert "2 went from right to wrong at least once, 2 of them in class “1”" in said
    assert "most often: 2 (3×)." in said
    noises = [(9, 9), (9, 9), (3, 100), (-1, 200)]
    assert "step 2 to 3, the gradient noise scale was roughly 150, beside a batch of 32" in said_of(
        noises=noises
    )
