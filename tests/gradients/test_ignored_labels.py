"""A loss's `ignore_index` holds wherever labels are read."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import (
    class_sensitivity,
    class_similarity,
    class_stiffness,
    gradient_gram,
    influence_scores,
    randomization_test,
    token_influence,
)
from tests import zoo
from tests.oracles import assert_close, flat_gradients

FORMS = {
    "module": lambda void: nn.CrossEntropyLoss(ignore_index=void),
    "partial": lambda void: functools.partial(F.cross_entropy, ignore_index=void),
    "lambda": lambda void: lambda out, y: F.nll_loss(out.log_softmax(1), y, ignore_index=void),
    "own": None,
}
# Out of range, negative, and a class of the model.
VOIDS = [255, -1, 0]


def marked(form, void, model, x, y):
    """The model, the data and the loss, with `void` for each label of −100."""
    y = y.masked_fill(y == -100, void)
    if form != "own":
        return model, (x, y), FORMS[form](void)

    def forward(net, x, labels):
        logits = net.a(x)
        return {"logits": logits, "loss": F.cross_entropy(logits, labels, ignore_index=void)}

    return zoo.Net(forward, a=model), {"x": x, "labels": y}, None


@pytest.mark.parametrize("void", VOIDS)
@pytest.mark.parametrize("form", FORMS)
def test_over_positions(form, void):
    plain, x, y = nn.Conv1d(2, 3, 1).double(), torch.randn(5, 2, 4), torch.randint(1, 3, (5, 4))
    y[:, 1], y[2, 2:] = -100, -100
    model, data, loss = marked(form, void, plain, x, y)

    def logit(output, labels):
        return -F.nll_loss(output, labels)

    rows = flat_gradients(plain, (x, y), logit)
    assert_close(gradient_gram(model, data, of="logit", loss=loss), rows @ rows.T, 1e-12)
    for call in (influence_scores, token_influence):
        expected = call(plain, (x, y), (x, y), of="margin")
        assert_close(call(model, data, data, of="margin", loss=loss), expected, 1e-9)


@pytest.mark.parametrize(("form", "void"), list(zip(FORMS, [0, 255, -1, 0], strict=True)))
def test_an_ignored_example_has_no_class(form, void):
    plain, x, y = zoo.mlp().double(), torch.randn(12, 6), torch.tensor([1, 2, -100] * 4)
    model, data, loss = marked(form, void, plain, x, y)
    kept = x[y > 0], y[y > 0]
    for call in (class_similarity, class_stiffness):
        found = call(model, data, loss=loss)
        assert found.classes.tolist() == [1, 2]
        assert_close(found.matrix, call(plain, kept).matrix, 1e-9)
    found = class_sensitivity(model, data, data, curvature="identity", loss=loss)
    expected = class_sensitivity(plain, kept, kept, curvature="identity")
    assert_close(12 * found.matrix, 8 * expected.matrix, 1e-9)
    assert not found.suprema_are_underestimates


@pytest.mark.parametrize("void", VOIDS)
def test_an_ignored_example_is_no_error_and_gets_no_random_label(void):
    x, y, seen = torch.eye(9), torch.tensor([1, 2, void] * 3), []

    def loss(output, labels):
        seen.extend([labels.eq(void).sum()] if len(labels) == 9 else [])
        return F.cross_entropy(output, labels, ignore_index=void)

    run = {"optimizer": lambda p: torch.optim.SGD(p, 2), "epochs": 40, "batch_size": 9}
    found = randomization_test(
        nn.Linear(9, 3), (x, y), (x, y), rates=[0, 1], rademacher_draws=0, loss=loss, **run
    )
    assert found.train_error.tolist() == [0, 0]
    assert found.test_error[0] == 0
    assert set(map(int, seen)) == {3}
