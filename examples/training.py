"""The networks of the examples, and a plain training loop."""

import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.datasets import Split

MODELS = ("mlp", "cnn", "resnet18")


def network(
    kind: str, images: Tensor, width: int, hidden: int, batch_norm: bool = False
) -> nn.Module:
    """For ten classes. An MLP has `hidden` layers, and the CNN two after its two convolutions."""
    if kind == "resnet18":
        from torchvision.models import resnet18

        model = resnet18(num_classes=10)
        model.conv1 = nn.Conv2d(images.shape[1], 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
        return model.to(images.device)

    def block(layer: nn.Module, norm: nn.Module) -> list[nn.Module]:
        return [layer, norm, nn.ReLU()] if batch_norm else [layer, nn.ReLU()]

    layers, features = [], images[0].numel()
    if kind == "cnn":
        for p, q in ((images.shape[1], 32), (32, 64)):
            layers += [*block(nn.Conv2d(p, q, 3, padding=1), nn.BatchNorm2d(q)), nn.MaxPool2d(2)]
        features, hidden = 64 * (images.shape[2] // 4) * (images.shape[3] // 4), 2
    layers.append(nn.Flatten())
    sizes = [features, *[width] * hidden]
    for p, q in itertools.pairwise(sizes):
        layers += block(nn.Linear(p, q), nn.BatchNorm1d(q))
    return nn.Sequential(*layers, nn.Linear(sizes[-1], 10)).to(images.device)


def epochs_of(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    train: Split,
    epochs: int,
    batch_size: int,
    loss=F.cross_entropy,
) -> Iterator[int]:
    """Trains, and stops after each epoch to yield its number, with the model in eval mode."""
    x, y = train
    for epoch in range(1, epochs + 1):
        model.train()
        for rows in torch.randperm(len(x)).tensor_split(-(-len(x) // batch_size)):
            optimizer.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimizer.step()
        model.eval()
        yield epoch


def interpolating(options, train: Split) -> nn.Module:
    """A new network, trained by Adam until it gets at most 0.1% of `train` wrong."""
    model = network(options.model, train[0], options.width, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for _ in epochs_of(model, optimizer, train, options.epochs, options.batch_size):
        if error(model, train) <= 0.001:
            break
    return model


def late_decay(optimizer: torch.optim.Optimizer, epochs: int):
    """A tenth of the rate for the last quarter of the epochs."""
    return torch.optim.lr_scheduler.MultiStepLR(optimizer, [epochs * 3 // 4])


@torch.no_grad()
def predictions(model: nn.Module, x: Tensor) -> Tensor:
    return torch.cat([model(part).argmax(1) for part in x.split(2000)])


def error(model: nn.Module, data: Split) -> float:
    return float((predictions(model, data[0]) != data[1]).double().mean())
