"""Small trained models, and leave-one-out worked out in the space of their weights."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.oracles import as_float64, flat_gradients, margin


def blobs(count, seed, classes=3, width=6):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % classes
    noise = torch.randn(count, width, generator=generator, dtype=torch.float64)
    return noise + 1.5 * F.one_hot(labels, width), labels


def trained(model, data, steps, loss=F.cross_entropy, rate=0.3):
    """Full-batch gradient descent."""
    for _ in range(steps):
        gradients = torch.autograd.grad(loss(model(data[0]), data[1]), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.data -= rate * gradient
    return model


def mlp(outputs=3, hidden=12):
    return nn.Sequential(nn.Linear(6, hidden), nn.Tanh(), nn.Linear(hidden, outputs)).double()


def overfitted():
    """A network with a clear gap, its training set and held-out data."""
    return trained(mlp(), train := blobs(45, 1), 150), train, blobs(150, 2)


def output(values, target):
    return values.sum()


def softplus(margins, labels):
    return -F.logsigmoid(margins)


def numbers(model, data, number):
    outputs = as_float64(model)(data[0].double()).detach()
    return torch.stack([number(o[None], y[None]) for o, y in zip(outputs, data[1], strict=True)])


def newton_changes(model, train, test, damping, number=margin, curve=softplus):
    """How each test number moves in one Newton step on the linearized objective without each i."""
    own, other = (flat_gradients(model, (x.double(), y), number) for x, y in (train, test))
    values = numbers(model, train, number).requires_grad_()
    (slopes,) = torch.autograd.grad(curve(values, train[1]).sum(), values, create_graph=True)
    (bends,) = torch.autograd.grad(slopes.sum(), values)
    count, rows = len(own), []
    for i in range(count):
        rest = torch.arange(count) != i
        hessian = own[rest].T @ (bends[rest, None] * own[rest]) / count
        hessian += damping * torch.eye(len(hessian), dtype=torch.float64)
        # At an optimum the whole gradient is zero, so what is left is minus example i's share.
        rows.append(other @ torch.linalg.solve(hessian, slopes[i].detach() * own[i] / count))
    return torch.stack(rows)


def newton_scores(model, train, test, damping, number=margin, curve=softplus):
    changes = newton_changes(model, train, test, damping, number, curve)
    now = numbers(model, test, number)
    return curve(now + changes, test[1]) - curve(now, test[1])


def ridge_fit(features, losses, ridge, start=None):
    """The weights that minimize losses(features·weights) + (ridge/2)·‖weights‖²."""
    weights = features.new_zeros(features.shape[1]) if start is None else start.clone()
    for _ in range(50):
        values = (features @ weights).requires_grad_()
        (slopes,) = torch.autograd.grad(losses(values), values, create_graph=True)
        (bends,) = torch.autograd.grad(slopes.sum(), values)
        hessian = features.T @ (bends[:, None] * features) + ridge * torch.eye(len(weights))
        weights -= (
            step := torch.linalg.solve(hessian, features.T @ slopes.detach() + ridge * weights)
        )
        if step.norm() < 1e-11:
            return weights
    raise AssertionError("The fit has not converged.")
