"""Wrong labels are found, and right ones left alone, under losses other than cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf

WRONG = [3, 50, 101, 222, 257, 290]
SMOOTHED = nn.CrossEntropyLoss(label_smoothing=0.2)


def squared(output, labels):
    return F.mse_loss(output, (labels[:, None] == torch.arange(4, device=labels.device)).to(output))


def smoothed_binary(output, labels):
    return F.binary_cross_entropy_with_logits(output[:, 0], 0.1 + 0.8 * labels)


def trained(loss, outputs=4, *last):
    classes = max(outputs, 2)
    labels = torch.arange(300) % classes
    x = 1.2 * torch.randn(classes, 10)[labels] + 0.7 * torch.randn(300, 10)
    labels[WRONG] = (labels[WRONG] + 1) % classes
    model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, outputs), *last)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(100):
        optimizer.zero_grad()
        loss(model(x), labels).backward()
        optimizer.step()
    return model, (x, labels)


def assert_finds_the_wrong(page):
    flagged = set(page.column("look wrong", "example", int))
    assert len(flagged & set(WRONG)) >= 5
    assert len(flagged) <= 9


@pytest.mark.parametrize(
    ("loss", "shape"),
    [
        (SMOOTHED, [4]),
        (squared, [4]),
        (nn.MultiMarginLoss(), [4]),
        (lambda p, labels: SMOOTHED(p.log(), labels), [4, nn.Softmax(1)]),
        (smoothed_binary, [1]),
        (lambda p, labels: smoothed_binary(p.logit(), labels), [1, nn.Sigmoid()]),
    ],
    ids=["smoothed", "squared", "hinge", "softmax", "one logit", "sigmoid"],
)
def test_under_another_loss(written, loss, shape):
    model, data = trained(loss, *shape)
    page = written(model, data, data, loss=loss, sections=["Worst test errors", "Doubtful labels"])
    assert_finds_the_wrong(page)
    assert "plain cross-entropy" in page.sections["Worst test errors"]


def test_a_models_own_loss_may_smooth(written):
    class Smoothing(nn.Sequential):
        def forward(self, x, labels=None):
            logits = super().forward(x)
            return {"logits": logits, "loss": None if labels is None else SMOOTHED(logits, labels)}

    model, (x, labels) = trained(SMOOTHED)
    data = {"x": x, "labels": labels}
    assert_finds_the_wrong(written(Smoothing(*model), data, data, sections="Doubtful labels"))


def test_a_fitted_curvature_and_the_neighbours_of_errors(written):
    model, (x, labels) = trained(SMOOTHED)
    curvature = gf.fit_curvature(model, (x, labels), loss=SMOOTHED)
    test = x[:1], labels[:1] + 1
    options = {"sections": ["Worst test errors", "Doubtful labels"], "curvature": curvature}
    page = written(model, (x, labels), test, loss=SMOOTHED, **options)
    assert_finds_the_wrong(page)
    # Its own true class works against the mislabelled error.
    assert [int(labels[int(card.split()[1])]) for card in page.cards[1:4]] == [0] * 3


def test_cross_entropy_is_known_by_its_values(written):
    model, data = trained(F.cross_entropy)
    pages = [
        written(model, data, (data[0], data[1].roll(1)), loss=loss, sections="Worst test errors")
        for loss in (None, lambda output, labels: F.nll_loss(output.log_softmax(1), labels))
    ]
    assert pages[0].sections == pages[1].sections
    assert "plain cross-entropy" not in pages[0].sections["Worst test errors"]
