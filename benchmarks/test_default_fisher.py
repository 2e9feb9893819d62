"""Class sensitivity of a CNN that fits Fashion-MNIST, by default and under the exact Fisher."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.report import Ratio
from examples import datasets
from gengap_fast import class_sensitivity, fit_curvature


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 16, 3), nn.Conv2d(16, 32, 3)
        self.hidden, self.head = nn.Linear(800, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = F.max_pool2d(self.first(x).relu(), 2)
        x = F.max_pool2d(self.second(x).relu(), 2)
        return self.head(self.hidden(x.flatten(1)).relu())


def trained_to_no_error(x, y):
    torch.manual_seed(0)
    model = Classifier().to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(300):
        for rows in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            logits = model(x)
        if (loss := float(F.cross_entropy(logits, y))) < 1e-3 and logits.argmax(1).equal(y):
            return model, loss
    pytest.fail("the network did not fit")


@pytest.mark.usefixtures("slow")
def test_the_default_agrees_with_the_exact_fisher(board):
    try:
        sides = datasets.fashion_mnist()
    except FileNotFoundError as error:
        pytest.skip(str(error))
    train, test = (
        (x[:n].to(board.device), y[:n].to(board.device))
        for (x, y), n in zip(sides, (3000, 1000), strict=True)
    )
    model, loss = trained_to_no_error(*train)
    default, exact = (
        class_sensitivity(model, train, test, curvature=curvature, progress=False).matrix
        for curvature in ("ekfac", fit_curvature(model, train, fisher="exact", progress=False))
    )
    ratios = default / exact
    assert 1 / 1.5 < ratios.min() <= ratios.max() < 1.5
    cells = {"least cell": Ratio(float(ratios.min())), "largest cell": Ratio(float(ratios.max()))}
    board.add("Default over exact Fisher", "Fashion-MNIST", {"loss": f"{loss:.0e}", **cells})
