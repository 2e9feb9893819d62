"""How near an index comes to exact scores, on networks trained on Fashion-MNIST."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from benchmarks.report import Passes, Share
from benchmarks.workloads import Chain
from examples import datasets


def mlp():
    hidden = nn.Linear(196, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return Chain(nn.Flatten(), *hidden, nn.Linear(256, 10))


def cnn():
    first = nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return Chain(*first, *second, nn.Linear(576, 128), nn.ReLU(), nn.Linear(128, 10))


def trained(model, x, y):
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(20):
        for rows in torch.randperm(len(x)).split(100):
            optimizer.zero_grad()
            F.cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


@pytest.mark.usefixtures("slow")
@pytest.mark.parametrize("build", [mlp, cnn])
def test_fidelity(board, build, tmp_path):
    try:
        sides = datasets.fashion_mnist()
    except FileNotFoundError as error:
        pytest.skip(str(error))
    train, test = (
        (F.avg_pool2d(x[:n], 2).to(board.device), y[:n].to(board.device))
        for (x, y), n in zip(sides, (4000, 100), strict=True)
    )
    torch.manual_seed(0)
    model = trained(build().to(board.device), *train)
    options = {"curvature": gf.fit_curvature(model, train), "progress": False}
    size = sum(parameter.numel() for parameter in model.parameters())
    exact = {
        normalize: gf.influence_scores(model, train, test, normalize=normalize, **options).T
        for normalize in (False, True)
    }
    for example_bytes in (1024, 4096):
        index = gf.build_index(
            model, train, tmp_path / str(example_bytes), example_bytes=example_bytes, **options
        )
        cells = {"bytes": example_bytes}
        for normalize, label in (False, ""), (True, ", normalized"):
            pairs = zip(exact[normalize], index.scores(test, normalize=normalize).T, strict=True)
            correlations = [torch.corrcoef(torch.stack(pair))[0, 1] for pair in pairs]
            found = index.top(test, 10, train=train, normalize=normalize).indices
            is_found = (exact[normalize].topk(10).indices[..., None] == found[:, None]).any(2)
            cells[f"correlation{label}"] = Passes(torch.stack(correlations).nanmean())
            cells[f"top 10 found{label}"] = Share(is_found.double().mean())
        board.add("Fidelity", f"{build.__name__.upper()}, {size:,} parameters", cells)
