"""What a user would write without this library."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, grad, vmap

from benchmarks import workloads


@torch.no_grad()
def distance(a, b):
    sides = (side if isinstance(side, list) else side.parameters() for side in (a, b))
    pairs = [(v, w) for v, w in zip(*sides, strict=True) if v.ndim >= 2]
    wide = ((v.float(), w.float()) for v, w in pairs)
    return sum((v / v.norm() - w / w.norm()).norm() for v, w in wide)


@torch.no_grad()
def zeta(model):
    weights = [w for w in model.parameters() if w.ndim >= 2]
    return sum(w.grad.norm(dtype=torch.float32) / w.norm(dtype=torch.float32) for w in weights)


@torch.no_grad()
def zeta_by_foreach(model):
    weights = [w for w in model.parameters() if w.ndim >= 2]
    sides = [w.grad for w in weights], weights
    top, bottom = (torch.stack(torch._foreach_norm(side, dtype=torch.float32)) for side in sides)
    return (top / bottom).sum()


def example_gradients(model, x, y):
    def loss(weights, example, label):
        return F.cross_entropy(functional_call(model, weights, example[None]), label[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    return vmap(grad(loss), in_dims=(None, 0, 0))(weights, x, y)


def gram(model, x, y):
    rows = (g.flatten(1) for g in example_gradients(model, x, y).values())
    return sum(g @ g.T for g in rows)


def language_model_gram(model, ids):
    """By a loop over the examples."""
    parameters = list(model.parameters())
    rows = [p.new_empty(len(ids), p.numel()) for p in parameters]
    for i, example in enumerate(ids[:, None]):
        gradients = torch.autograd.grad(model(example, labels=example).loss, parameters)
        for out, gradient in zip(rows, gradients, strict=True):
            out[i] = gradient.flatten()
    return sum(g @ g.T for g in rows)


def language_model_gram_by_vmap(model, ids):
    def loss(weights, example):
        logits = functional_call(model, weights, example[None]).logits[0]
        return F.cross_entropy(logits[:-1], example[1:])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    # In four parts, as all at once takes more than twice the memory of the gradients.
    each = vmap(grad(loss), in_dims=(None, 0))
    parts = [[g.flatten(1) for g in each(weights, part).values()] for part in ids.chunk(4)]
    rows = (torch.cat(pieces) for pieces in zip(*parts, strict=True))
    return sum(g @ g.T for g in rows)


def class_sensitivity(model, train, test, chunk=128):
    """EK-FAC with every gradient formed, for a chain of linear and convolutional layers."""
    (x, y), (test_x, test_y) = train, test
    layers = {k: m for k, m in model.named_children() if isinstance(m, nn.Linear | nn.Conv2d)}
    drawn = workloads.sampled_targets(model, x)
    bases = _kronecker_bases(model, layers, x.split(chunk), drawn.split(chunk))

    def rotated(inputs, labels):
        for part in zip(inputs.split(chunk), labels.split(chunk), strict=True):
            g = example_gradients(model, *part)
            blocks = (
                torch.cat([g[f"{k}.weight"].flatten(2), g[f"{k}.bias"][..., None]], 2)
                for k in layers
            )
            yield [(qs.T @ m @ qa).flatten(1) for m, (qa, qs) in zip(blocks, bases, strict=True)]

    squares = [[g.square().sum(0) for g in blocks] for blocks in rotated(x, drawn)]
    spectra = [sum(parts) / len(x) for parts in zip(*squares, strict=True)]
    queries = [torch.cat(parts) for parts in zip(*rotated(test_x, test_y), strict=True)]
    for query, spectrum in zip(queries, spectra, strict=True):
        query /= spectrum + 0.1 * spectrum.mean()
    rows = (sum(g @ h.T for g, h in zip(gs, queries, strict=True)) for gs in rotated(x, y))
    return class_means(torch.cat(list(rows)) / len(x), y, test_y)


def class_means(scores, train_labels, test_labels):
    left, right = (F.one_hot(labels).to(scores) for labels in (train_labels, test_labels))
    return (left / left.sum(0)).T @ scores.abs() @ (right / right.sum(0))


def _kronecker_bases(model, layers, batches, labels):
    sums = {name: [0, 0] for name in layers}
    for h, y in zip(batches, labels, strict=True):
        inputs, outputs = [], []
        for name, module in model.named_children():
            out = module(h)
            if name in layers:
                inputs.append(h.detach())
                outputs.append(out)
            h = out
        gradients = torch.autograd.grad(F.cross_entropy(h, y, reduction="sum"), outputs)
        for (name, module), a, s in zip(layers.items(), inputs, gradients, strict=True):
            if isinstance(module, nn.Conv2d):
                a = F.unfold(a, module.kernel_size, padding=module.padding).mT.flatten(0, 1)
                s = s.flatten(2).mT.flatten(0, 1)
            for side, rows in enumerate((F.pad(a, (0, 1), value=1).double(), s.double())):
                sums[name][side] += rows.T @ rows
    return [[torch.linalg.eigh(m).eigenvectors.float() for m in pair] for pair in sums.values()]
