"""A plain weighted training loop, and small problems for it."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim import lr_scheduler

from tests import zoo

OPTIMIZERS = {
    "sgd": lambda p: optim.SGD(p, 0.1),
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.8, dampening=0.3, weight_decay=0.05),
    "nesterov": lambda p: optim.SGD(
        p, 0.1, momentum=0.8, nesterov=True, weight_decay=0.05, foreach=True
    ),
    "adam": lambda p: optim.Adam(p, 0.03, weight_decay=0.05),
    "amsgrad": lambda p: optim.Adam(p, 0.03, betas=(0.7, 0.6), amsgrad=True),
    "adamw": lambda p: optim.AdamW(_by_axes(list(p)), 0.03),
    "maximize": lambda p: optim.SGD(p, 0.01, momentum=0.5, weight_decay=0.1, maximize=True),
    "adam maximize": lambda p: optim.Adam(p, 0.01, weight_decay=0.1, maximize=True),
}
SCHEDULERS = {
    None: None,
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
}
RECIPE = {"epochs": 3, "batch_size": 4, "seed": 5}


def _by_axes(parameters):
    matrices, rest = ([p for p in parameters if (p.ndim > 1) == side] for side in (True, False))
    return [{"params": matrices, "weight_decay": 0.5}, {"params": rest, "weight_decay": 0}]


def with_a_wrapped_step(parameters):
    optimizer = optim.SGD(parameters := list(parameters), 0.3)

    def clipped_step():
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optim.SGD.step(optimizer)

    optimizer.step = clipped_step
    return optimizer


def problem(momentum=0.3):
    """With dropout, batch norm, and a short last batch."""
    torch.manual_seed(0)
    layers = nn.Linear(3, 5, bias=False), nn.BatchNorm1d(5, momentum=momentum), nn.GELU()
    model = nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(5, 3)).double()
    train, test = (zoo.labelled(count, 3) for count in (11, 3))
    return model, (train[0].double(), train[1]), (test[0].double(), test[1])


def losses(output, labels):
    return F.cross_entropy(output, labels, reduction="none")


def plain_run(
    model, train, weights, *, optimizer, epochs, batch_size, seed, scheduler=None, loss=losses
):
    """It shares with the library only how the batches and each step's seed are drawn."""
    model, (x, y) = copy.deepcopy(model).train(), train
    optimizer = optimizer(model.parameters())
    scheduler = scheduler and scheduler(optimizer)
    is_by_batch = isinstance(scheduler, lr_scheduler.OneCycleLR)
    for epoch in range(epochs):
        generator = np.random.default_rng([seed, 3, epoch])
        batches = torch.from_numpy(generator.permutation(len(x))).split(batch_size)
        for rows, own in zip(batches, generator.integers(1 << 32, size=len(batches)), strict=True):
            torch.manual_seed(int(own))
            optimizer.zero_grad()
            (weights[rows] * loss(model(x[rows]), y[rows])).mean().backward()
            optimizer.step()
            if is_by_batch:
                scheduler.step()
        if scheduler and not is_by_batch:
            scheduler.step()
    return model.eval()


def plain_values(model, train, test, keep, scalar=losses, control=False, **recipe):
    runs = (plain_run(model, train, weights.double(), **recipe) for weights in keep)
    return torch.stack([scalar(run(test[0]), test[1]).detach() for run in runs])
