"""A call that can only give zeros is refused, and examples that are routed elsewhere are not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as g
from tests import zoo
from tests.oracles import assert_close, gram_of, loop_gradients

RUN = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1, "batch_size": 6}
CALLS = {
    "gram": g.gradient_gram,
    "trace": lambda *given, **options: g.gradient_gram(*given, of="trace", **options),
    "noise": g.bounds.pac_bayes_bound,
    "stiffness": g.class_stiffness,
    "real steps": lambda *given, **options: g.kernelized_similarity(*given, lr=0.1, **options),
    "ekfac": g.fit_curvature,
    "hessian": lambda *given, **options: g.fit_curvature(*given, kind="hessian", **options),
    "scores": lambda model, data, **options: g.influence_scores(model, data, data, **options),
    "randomization": lambda m, data, **options: g.randomization_test(
        m, data, data, **RUN, **options
    ),
    "training": lambda m, data, **options: g.training_influence(m, data, data, **RUN, **options),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_forward_that_runs_another_model(name):
    model, data = zoo.mlp(), zoo.labelled(6, 6)
    other = copy.deepcopy(model)
    with pytest.raises(ValueError, match="forward= runs the model that it is given"):
        CALLS[name](model, data, forward=lambda _, x: other(x.cpu()).to(x.device))
    assert all(parameter.grad is None for parameter in other.parameters())


@pytest.mark.parametrize(
    ("argument", "name"), [("of", "gram"), ("of", "scores"), ("loss", "scores"), ("loss", "ekfac")]
)
@pytest.mark.parametrize("has_graph", [True, False])
def test_a_function_that_leaves_the_output_unused(argument, name, has_graph):
    scale = torch.ones((), requires_grad=has_graph)
    options = {argument: lambda output, y: scale * F.cross_entropy(output.detach(), y)}
    with pytest.raises(ValueError, match=f"{argument}= has no gradient"):
        CALLS[name](zoo.mlp(), zoo.labelled(6, 6), **options)


def test_a_parameter_that_the_model_never_uses():
    model = zoo.Net(lambda net, x: net.a(x), a=zoo.mlp(), spare=nn.Linear(2, 2))
    with pytest.raises(ValueError, match="uses what params= chooses"):
        g.gradient_gram(model, zoo.labelled(6, 6), params="spare.*")


@pytest.mark.parametrize("batch_size", [1, 2])
def test_batches_and_questions_that_are_routed_elsewhere(batch_size):
    def forward(net, x):
        out, is_rare = net.a(x), x[:, 0] > 5
        return out + is_rare[:, None] * net.rare(x) if is_rare.any() else out

    model, (x, y) = zoo.Net(forward, a=nn.Linear(4, 3), rare=nn.Linear(4, 3)), zoo.labelled(8, 4)
    x[5, 0], options = 6, {"params": "rare.*", "batch_size": batch_size}
    rows = loop_gradients(model.double(), x, y)
    expected = gram_of({name: own for name, own in rows.items() if "rare" in name})
    assert_close(g.gradient_gram(model, (x, y), **options), expected, 1e-12)
    for curvature in ("identity", "ekfac", "ggn", "hessian"):
        scores = g.influence_scores(model, (x, y), (x, y), curvature=curvature, **options)
        assert scores.nonzero().tolist() == [[5, 5]]
    assert not g.influence_scores(model, (x, y), (x[:1], y[:1]), **options).any()


def test_a_split_whose_labels_the_model_skips():
    def forward(net, x, labels):
        logits, known = net.a(x), labels >= 0
        loss = F.cross_entropy(logits[known], labels[known]) if known.any() else x.new_zeros(())
        return {"logits": logits, "loss": loss}

    model, (x, y) = zoo.Net(forward, a=zoo.mlp()), zoo.labelled(6, 6)
    train, test = {"x": x, "labels": y}, {"x": x, "labels": torch.full_like(y, -1)}
    with pytest.raises(ValueError, match="label -1 of example 0 of test is out of range"):
        g.influence_scores(model, train, test, curvature="identity")
