import copy
import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import LBFGS, SGD, Adam, lr_scheduler

from gengap_fast import bounds, twin_runs
from tests import zoo
from tests.bounds import chains


def sgd(parameters):
    return SGD(parameters, lr=0.1)


def network():
    middle = nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3)
    return nn.Sequential(nn.Linear(4, 8), *middle, nn.Linear(8, 3)).double()


def data(count):
    x, y = zoo.labelled(count, 4)
    return x.double(), y


def twins(model, train, held_out, **options):
    defaults = {"optimizer": sgd, "epochs": 3, "batch_size": 5}
    return twin_runs(model, train, held_out, **defaults | options)


def recorded(model, train, held_out, **options):
    """The result, and the rows and random state of each step of the first twin."""
    steps, first = [], []

    def forward(copied, x):
        if copied.training and copied is (first or first.append(copied) or first)[0]:
            rows = (x.cpu()[:, None] == train[0]).all(2).nonzero()[:, 1]
            steps.append((rows, torch.get_rng_state()))
        return copied(x)

    return twins(model, train, held_out, forward=forward, **options), steps


def plain_run(model, x, y, steps, optimizer, scheduler=None):
    """The model after each epoch of four steps, and each step's ζ, gradient and largest loss."""
    model, models, seen = copy.deepcopy(model).train(), [], []
    optimizer = optimizer(model.parameters())
    scheduler = scheduler and scheduler(optimizer)
    for step, (rows, state) in enumerate(steps):
        torch.set_rng_state(state)
        optimizer.zero_grad()
        F.cross_entropy(logits := model(x[rows]), y[rows]).backward()
        zeta = sum(w.grad.norm() / w.norm() for w in model.parameters() if w.ndim > 1)
        gradient = torch.cat([w.grad.flatten() for w in model.parameters()]).norm()
        largest = F.cross_entropy(logits, y[rows], reduction="none").max()
        seen.append([zeta.item(), gradient.item(), largest.item()])
        optimizer.step()
        if step % 4 == 3:
            models.append(copy.deepcopy(model).eval())
            if scheduler:
                scheduler.step()
    return models, torch.tensor(seen, dtype=torch.float64)


def euclidean(f, g):
    vectors = (nn.utils.parameters_to_vector(model.parameters()) for model in (f, g))
    return torch.dist(*vectors).item()


def chained(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.5, total_iters=2),
        lr_scheduler.CosineAnnealingLR(optimizer, 3),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [2])


RECIPES = {
    "SGD": {"optimizer": sgd},
    "momentum": {
        "optimizer": lambda p: SGD(p, lr=0.1, momentum=0.9, weight_decay=0.01),
        "scheduler": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8),
    },
    "Adam": {"optimizer": lambda p: Adam(p, lr=0.01), "scheduler": chained},
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.host_only("replays dropout from the CPU's generator", "True")
def test_the_fork_equals_two_full_runs(name, late):
    model, (x, y), (other_x, other_y) = network(), data(20), data(6)
    options = RECIPES[name] | {"epochs": 5, "alpha": 2.0, "delta": 0.1, "control": 1e-3}
    _, steps = recorded(model, (x, y), (other_x, other_y), **options)
    firsts = {row: step for step in range(19, -1, -1) for row in steps[step][0].tolist()}
    row = (max if late else min)(firsts, key=firsts.get)
    found = twins(model, (x, y), (other_x, other_y), swaps=[(row, 2)], **options)
    assert found.first_draw.tolist() == [firsts[row]]
    assert firsts[row] > 4 if late else firsts[row] == 0

    swapped_x, swapped_y, nudged_x = x.clone(), y.clone(), x.clone()
    swapped_x[row], swapped_y[row], nudged_x[row] = other_x[2], other_y[2], x[row] + 1e-3
    sets = (x, y), (swapped_x, swapped_y), (nudged_x, y)
    (fs, seen), (gs, _), (hs, _) = (plain_run(model, *s, steps, **RECIPES[name]) for s in sets)
    curves = {
        "distance": [chains.layer_distances(f, g).sum() for f, g in zip(fs, gs, strict=True)],
        "control_distance": [
            chains.layer_distances(f, h).sum() for f, h in zip(fs, hs, strict=True)
        ],
        "euclidean": list(map(euclidean, fs, gs)),
        "zeta": seen[:, 0].view(5, 4).mean(1),
        "held_out_loss": [F.cross_entropy(f(other_x), other_y).item() for f in fs],
        "held_out_error": [(f(other_x).argmax(1) != other_y).double().mean() for f in fs],
    }
    for field, values in curves.items():
        expected = pytest.approx(list(map(float, values)), rel=1e-7, abs=0)
        assert getattr(found, field)[0].tolist() == expected, field

    def bits(net, inputs, labels):
        return F.cross_entropy(net(inputs), labels, reduction="none").detach() / math.log(2)

    def theorem_6(loss, largest, epsilon):
        return float(loss + math.sqrt((2 * largest**2 + 12 * 20 * largest * epsilon) / (20 * 0.1)))

    f, g, z = fs[-1], gs[-1], (other_x[2:3], other_y[2:3])
    radius = max(x.norm(dim=1).max(), z[0].norm()).item()
    for alpha, value in ((2.0, found.bound.value), (0.5, found.bound_by_alpha[0].item())):
        epsilon = math.sqrt(2) / math.log(2) * radius * alpha**2 * curves["distance"][-1]
        largest = math.log2(1 + 2 * math.exp(math.sqrt(2) * radius * alpha**2))
        loss = bits(chains.normalized(f, alpha), x, y).mean()
        assert value == pytest.approx(theorem_6(loss, largest, epsilon), rel=1e-7)
    direct = bits(chains.normalized(f, 2.0), *z) - bits(chains.normalized(g, 2.0), *z)
    assert found.direct.item() == pytest.approx(direct.abs().item(), rel=1e-7)
    largest = max(seen[:, 2].max() / math.log(2), bits(f, x, y).max(), bits(f, *z).max())
    epsilon = seen[:, 1].max() / math.log(2) * curves["euclidean"][-1]
    expected = theorem_6(bits(f, x, y).mean(), largest, epsilon)
    assert found.euclidean_bound.value == pytest.approx(expected, rel=1e-7)
    assert any("batch norm" in text for text in found.bound.unmet)


@pytest.mark.parametrize("most_kept", [20, 1000])
def test_float32_steps_are_read_as_they_were(most_kept, monkeypatch):
    monkeypatch.setattr("gengap_fast.experiments.twin_readings._MOST_KEPT_LOGITS", most_kept)
    model, (x, y) = network().float(), zoo.labelled(20, 4)
    found, steps = recorded(model, (x, y), (x, y), swaps=[(0, 1)])
    models, seen = plain_run(model, x, y, steps, sgd)
    torch.testing.assert_close(found.zeta[0], seen[:, 0].view(3, 4).mean(1), rtol=1e-5, atol=0)
    at_the_end = F.cross_entropy(models[-1](x), y, reduction="none").max().item()
    assert seen[:, 2].max() > at_the_end
    terms = found.euclidean_bound.terms
    expected = (seen[:, 1:].amax(0) / math.log(2)).tolist()
    assert [terms["lipschitz"], terms["max_loss"]] == pytest.approx(expected, rel=1e-5)


def test_a_chain_that_writes_to_its_inputs_trains_as_one_that_does_not():
    (x, y), head = data(20), nn.Linear(4, 3).double()
    models = (nn.Sequential(nn.LeakyReLU(0.5, inplace), head) for inplace in (False, True))
    before, (kept, written) = x.clone(), (twins(model, (x, y), (x, y)) for model in models)
    assert torch.equal(x, before)
    assert (kept.distance > 0).any()
    assert torch.equal(kept.distance, written.distance)
    assert torch.equal(kept.held_out_loss, written.held_out_loss)


def test_two_full_runs_have_the_same_bits_until_the_example_is_drawn():
    model, (x, y), held_out = network(), data(20), data(3)
    found, steps = recorded(model, (x, y), held_out, epochs=5, seed=1)
    firsts = {row: step for step in range(19, -1, -1) for row in steps[step][0].tolist()}
    row = max(firsts, key=firsts.get)
    found = twins(model, (x, y), held_out, epochs=5, seed=1, swaps=[(row, 0)])
    drawn_in = firsts[row] // 4
    assert drawn_in > 0
    assert (found.euclidean[0] > 0).tolist() == [epoch >= drawn_in for epoch in range(5)]


def noisy(net, x):
    noise = random.random() + np.random.rand() if net.training else 0
    return net.body(x + noise)


@pytest.mark.parametrize(
    "recipe",
    [
        *RECIPES.values(),
        {"optimizer": lambda p: LBFGS(p, lr=0.1, max_iter=3)},
        {"scheduler": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)},
    ],
)
@pytest.mark.filterwarnings("error")
def test_replacing_an_example_by_itself_gives_exactly_zero(recipe):
    model, train = zoo.Net(noisy, body=network()), data(20)
    found = twins(model, train, train, swaps=[(row, row) for row in range(4)], **recipe)
    assert found.first_draw.max() > 0
    assert not found.euclidean.any()
    assert (found.distance.any(), found.direct, found.epsilon) == (False, 0, 0)


def test_theorem_1_lies_above_the_stability_of_logistic_regression():
    x = F.normalize(torch.randn(260, 5, dtype=torch.float64))
    y = (x[:, 0] + 0.3 * torch.randn(260) > 0).long()
    model = nn.Linear(5, 1, bias=False).double()
    model.weight.data *= 10 / model.weight.norm()
    options = {"optimizer": lambda p: SGD(p, lr=0.02), "epochs": 2, "batch_size": 2, "pairs": 12}
    found = twins(model, (x[:200], y[:200]), (x[200:], y[200:]), **options)
    theorem = bounds.convex_stability(
        alpha=1, lipschitz=1, n=200, batch_size=2, init_norm=10, lrs=[0.02] * 200, smoothness=0.25
    )
    assert (theorem.vacuous, theorem.unmet) == (False, ())
    # ε bounds the change of the loss at any example, and is in bits.
    assert 0 < found.direct <= found.epsilon
    assert theorem.value / 100 < found.epsilon * math.log(2) < theorem.value


def test_the_model_and_the_random_state_are_left_alone():
    model, train, held_out = network().eval(), data(20), data(5)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    others = random.getstate(), np.random.get_state()[1].tolist()
    with torch.inference_mode():
        first = twins(model, train, held_out, pairs=2)
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert (model.training, model[0].weight.grad) == (False, None)
    assert torch.equal(state, torch.get_rng_state())
    assert others == (random.getstate(), np.random.get_state()[1].tolist())
    again = twins(model.train(), train, held_out, pairs=2)
    assert json.dumps(first.to_dict(), allow_nan=False) == json.dumps(again.to_dict())
    assert "Normalized twin bound" in repr(first)


def test_a_resnet_and_a_regression_get_distances_alone():
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 3)}
    residual = zoo.Net(lambda net, x: net.c((h := net.a(x)) + net.b(h).relu()), **parts).double()
    found = twins(residual, data(20), data(5))
    assert (found.bound, found.epsilon, found.distance[0, -1] > 0) == (None, None, True)
    assert "skip connection" in found.reason
    assert found.reason in repr(found)
    train, held_out = ((torch.randn(n, 4), torch.randn(n, 1)) for n in (20, 5))
    found = twins(nn.Linear(4, 1), train, held_out, loss=nn.MSELoss())
    assert (found.held_out_error, found.distance[0, -1] > 0) == (None, True)
    assert "integer label" in found.reason


def test_a_language_model_trains_on_its_own_loss():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 11}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    ids = torch.randint(11, (10, 6))
    text = {"input_ids": ids, "labels": ids}
    still = twins(model, text, text, optimizer=lambda p: SGD(p, lr=0), epochs=1)
    assert still.held_out_loss.item() == pytest.approx(model(**text).loss.item(), rel=1e-5)
    found = twins(model, text, text, swaps=[(1, 1), (1, 0)])
    assert found.first_draw.min() >= 0
    assert (found.distance[:, -1] > 0).tolist() == [False, True]
    assert found.held_out_error is None


def test_steps_that_do_not_repeat_are_reported():
    generator = torch.Generator()

    def forward(model, x):
        return model(x + model.training * torch.randn(x.shape, generator=generator).to(x))

    with pytest.warns(UserWarning, match="Two equal steps gave different weights"):
        twins(network(), data(20), data(5), forward=forward, pairs=4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: {"batch_size": 21}, "more than the n=20"),
        (lambda model: {"control": 1e-30}, "lost to rounding"),
        (lambda model: {"delta": 1}, "delta must be"),
        (lambda model: {"swaps": [(20, 0)]}, r"row of train \(0 to 19\)"),
        (lambda model: {"swaps": [(0, 0)] * 2, "pairs": 3}, "pairs is 3"),
        (lambda model: {"optimizer": sgd(model.parameters())}, "function of the parameters"),
        (lambda model: {"optimizer": lambda p: sgd(model.parameters())}, "that it is given"),
        (lambda model: {"forward": lambda copied, x: model(x)}, "of the original"),
        (lambda model: {"optimizer": lambda p: SGD(p, lr=1e200)}, "diverged in epoch 1"),
    ],
)
def test_bad_input_is_refused_and_trains_nothing(change, message):
    model = network()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, TypeError), match=message):
        twins(model, data(20), data(5), **change(model))
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
