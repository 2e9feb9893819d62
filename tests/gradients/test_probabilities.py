"""A model that ends in a sigmoid is the same model without it, in every call."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from tests.reporting.pages import Page

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 4}


class Ending(nn.Module):
    def __init__(self, body, end):
        super().__init__()
        self.body, self.end = body, end

    def forward(self, x):
        return self.end(self.body(x))


def problem(outputs=1, scale=1.0):
    body, x = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, outputs)), torch.randn(12, 3)
    body[2].weight.data *= scale
    return body, (x, torch.arange(12) % max(outputs, 2))


CALLS = {
    "gram": lambda m, d: gf.gradient_gram(m, d),
    "margin": lambda m, d: gf.kernelized_similarity(m, d, of="margin"),
    "unlabelled": lambda m, d: gf.gradient_gram(m, d[0], of="logit"),
    "stiffness": lambda m, d: gf.stiffness(m, d),
    "ekfac": lambda m, d: gf.influence_scores(m, d, d),
    "ggn": lambda m, d: gf.self_influence(m, d, curvature="ggn", damping=0.1),
    "hessian": lambda m, d: gf.self_influence(m, d, curvature="hessian", damping=1e3),
    "twins": lambda m, d: gf.twin_runs(m, d, d, **RECIPE).held_out_loss,
    "randomization": lambda m, d: gf.randomization_test(m, d, d, **RECIPE).curve,
    "PAC-Bayes": lambda m, d: gf.bounds.pac_bayes_bound(m, d, samples=3).terms,
}
ENDINGS = {
    "squeezed": lambda z: torch.sigmoid(z).squeeze(),
    "in place": lambda z: z.sigmoid_().view(-1).float(),
    "indexed": lambda z: F.sigmoid(z.repeat(1, 2))[:, 1],
}


def assert_close(a, b):
    torch.testing.assert_close(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_confident_sigmoid_gives_what_its_logit_does(call):
    body, data = problem(scale=200)
    assert (body(data[0]).sigmoid() == 1).any()
    assert_close(CALLS[call](Ending(body, nn.Sigmoid()), data), CALLS[call](body, data))


@pytest.mark.parametrize("ending", ENDINGS)
def test_however_the_sigmoid_is_written(ending):
    body, data = problem(scale=200)
    assert_close(
        gf.gradient_gram(Ending(body, ENDINGS[ending]), data), gf.gradient_gram(body, data)
    )


@pytest.mark.parametrize("call", ["gram", "margin", "twins", "randomization"])
def test_a_sigmoid_that_is_clamped_averaged_or_scripted(call):
    body, data = problem()
    for end in (
        torch.jit.script(nn.Sigmoid()),
        lambda z: z.sigmoid().clamp(1e-6, 1 - 1e-6),
        lambda z: torch.stack([z.sigmoid()] * 2).mean(0),
    ):
        assert_close(CALLS[call](Ending(body, end), data), CALLS[call](body, data))


def test_real_steps_and_the_report_take_binary_cross_entropy(tmp_path):
    body, data = problem()
    model = Ending(body, nn.Sigmoid())

    def written_out(p, labels):
        return F.binary_cross_entropy(p[:, 0], labels.to(p.dtype))

    found = gf.kernelized_similarity(model, data, lr=0.1)
    assert_close(found, gf.kernelized_similarity(model, data, lr=0.1, loss=written_out))
    page = Page(gf.report(model, data, data, path=tmp_path / "r.html").path)
    expected = written_out(model(data[0]), data[1]).item()
    assert page.column("parameters", "loss")[0] == pytest.approx(expected, rel=1e-3)


def test_a_sigmoid_inside_the_model_changes_nothing():
    body, data = problem()
    model = Ending(body, lambda z: z.sigmoid().clone().mul_(z))
    expected = gf.gradient_gram(
        model, data, loss=lambda z, y: F.binary_cross_entropy_with_logits(z[:, 0], y.float())
    )
    assert_close(gf.gradient_gram(model, data), expected)


@pytest.mark.parametrize("end", [nn.Softmax(1), nn.Sigmoid()], ids=["softmax", "sigmoids"])
def test_several_probabilities_need_a_loss_and_keep_their_margin(end):
    body, data = problem(3)
    model = Ending(body, end)
    for call in ("gram", "ekfac", "stiffness", "twins"):
        with pytest.raises(ValueError, match="no default loss"):
            CALLS[call](model, data)
    assert_close(CALLS["margin"](model, data), CALLS["margin"](body, data))
    # Taken at its word, although it is a softmax of probabilities.
    expected = gf.gradient_gram(body, data, loss=lambda z, y: F.cross_entropy(end(z), y))
    assert_close(gf.gradient_gram(model, data, loss=F.cross_entropy), expected)


@pytest.mark.parametrize(
    ("outputs", "end", "advised"),
    [
        (1, lambda z: z.sigmoid() + 1e-8, torch.logit),
        (3, lambda z: (z.softmax(1) + z.softmax(1)) / 2, torch.log),
        (3, lambda z: z.log_softmax(1).exp(), torch.log),
    ],
)
def test_arithmetic_on_probabilities_is_never_read_as_logits(outputs, end, advised):
    body, data = problem(outputs)
    with pytest.raises(ValueError, match="loss="):
        gf.gradient_gram(model := Ending(body, end), data)
    found = gf.gradient_gram(model, data, forward=lambda model, x: advised(model(x)))
    assert_close(found, gf.gradient_gram(body, data))
