"""`gengap demo`: trains a small network on handwritten digits and runs all three kernels."""

import copy
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gengap_fast.kernels.dispatch import active_backend
from gengap_fast.metrics.distance import layer_angle_distance, layer_geometry
from gengap_fast.metrics.elasticity import kernelized_similarity
from gengap_fast.metrics.sensitivity import class_sensitivity
from gengap_fast.plotting.plots import plot_similarity_by_class
from gengap_fast.reporting.report import report
from gengap_fast.storage.files import replacing
from gengap_fast.training.monitor import Monitor

_TRAIN_SIZE, _EPOCHS, _BATCH_SIZE = 1200, 15, 50
Pair = tuple[Tensor, Tensor]


def run_demo(out: Path) -> int:
    backend = active_backend("cpu")
    out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    train, test = _digits()
    model = _network()
    start = copy.deepcopy(model)
    print(f"Training a CNN on {len(train[0])} handwritten digits. Back end: {backend}.")
    monitor = _train(model, train, test)
    zetas = monitor.history["zeta"].view(_EPOCHS, -1).mean(1)
    with torch.no_grad():
        scores = [(model(x).argmax(1) == y).float().mean() for x, y in (train, test)]
    print(f"Accuracy: {scores[0]:.1%} on them, and {scores[1]:.1%} on {len(test[0])} others.")

    print("\n1. How far the weights turned")
    geometry = layer_geometry(start, model)
    print(f"d(f,g) from the start to the end: {layer_angle_distance(start, model):.4f}")
    print(f"zeta, as a mean: {zetas[0]:.4f} in the first epoch, {zetas[-1]:.4f} in the last")
    print(geometry)

    print("\n2. Local elasticity: how a step on one test digit moves the margin of another")
    similarity = kernelized_similarity(model, test)
    same = test[1][:, None] == test[1]
    others = ~torch.eye(len(same), dtype=torch.bool)
    print(f"S_ker within classes:  {similarity[same & others].mean():9.2f}")
    print(f"S_ker between classes: {similarity[~same].mean():9.2f}")

    print("\n3. Class sensitivity: how removing a training digit changes a test digit's loss")
    sensitivity = class_sensitivity(model, train, test)
    print(sensitivity)

    print()
    pictures = {
        "layer_distances.png": geometry.plot,
        "kernelized_similarity.png": lambda ax: plot_similarity_by_class(
            similarity, test[1], test[1].unique(), ax
        ),
        "class_sensitivity.png": sensitivity.plot,
    }
    for name, draw in pictures.items():
        figure = Figure(figsize=(6, 5), layout="constrained")
        draw(figure.subplots())
        with replacing(out / name) as partial:
            figure.savefig(partial, format="png", dpi=130)
        print(f"Saved {out / name}")
    page = report(
        model,
        train,
        test,
        path=out / "report.html",
        max_examples=_TRAIN_SIZE,
        start=start,
        monitor=monitor,
        train_batch_size=_BATCH_SIZE,
    )
    print(f"Saved {page.path}")
    return 0


def _digits() -> tuple[Pair, Pair]:
    pixels, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels))
    x = torch.tensor(pixels / 8 - 1, dtype=torch.float32).view(-1, 1, 8, 8)[order]
    y = torch.tensor(labels)[order]
    return (x[:_TRAIN_SIZE], y[:_TRAIN_SIZE]), (x[_TRAIN_SIZE:], y[_TRAIN_SIZE:])


def _network() -> nn.Module:
    network = nn.Sequential()
    for name, layer in {
        "conv1": nn.Conv2d(1, 16, 3, padding=1),
        "relu1": nn.ReLU(),
        "conv2": nn.Conv2d(16, 32, 3, stride=2, padding=1),
        "relu2": nn.ReLU(),
        "flatten": nn.Flatten(),
        "hidden": nn.Linear(512, 64),
        "relu3": nn.ReLU(),
        "head": nn.Linear(64, 10),
    }.items():
        network.add_module(name, layer)
    return network


def _train(model: nn.Module, train: Pair, test: Pair) -> Monitor:
    loader = DataLoader(TensorDataset(*train), _BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS)
    with Monitor(model, optimizer, reference="start", probe_every=len(loader)) as monitor:
        monitor.track(loader, validation=test)
        for _ in range(_EPOCHS):
            for x, y in loader:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
            schedule.step()
    return monitor
