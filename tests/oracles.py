"""Slow float64 definitions that share no code with the library."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def assert_close(result, expected, tolerance):
    """In norm, relative to the expected value. NaN never passes."""
    result, expected = result.detach().cpu().double(), torch.as_tensor(expected).cpu().double()
    assert result.shape == expected.shape
    error, size = (result - expected).norm(), expected.norm()
    assert error <= tolerance * size, f"off by {error:.2e}, of {size:.2e}"


def layer_distance(a, b):
    """Normalizes, then subtracts, with exactly rounded sums."""

    def unit(tensor):
        values = tensor.detach().cpu().double().flatten()
        largest = float(values.abs().max()) if len(values) else 0
        if largest == 0:
            return values
        values = values / largest
        return values / math.sqrt(math.fsum(values.square().numpy().data))

    return math.sqrt(math.fsum((unit(a) - unit(b)).square().numpy().data))


def as_float64(model):
    return copy.deepcopy(model).cpu().double().eval()


def row(value, i):
    if isinstance(value, dict):
        return {key: row(item, i) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(row(item, i) for item in value)
    part = value[i : i + 1].cpu().clone()
    return part.double() if part.is_floating_point() else part


def call(model, inputs):
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def loop_gradients(model, x, y, scalar=F.cross_entropy, forward=call):
    """`[n, elements]` for each parameter that requires a gradient, one example at a time."""
    model = as_float64(model)
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    for i in range(len(y)):
        value = scalar(forward(model, row(x, i)), row(y, i)).sum()
        gradients = torch.autograd.grad(value, list(parameters.values()), materialize_grads=True)
        rows.append([gradient.to_dense().flatten() for gradient in gradients])
    return dict(zip(parameters, map(torch.stack, zip(*rows, strict=True)), strict=True))


def gram_of(left, right=None):
    return sum(g @ (right or left)[name].T for name, g in left.items())


def loop_gram(model, x, y, **options):
    return gram_of(loop_gradients(model, x, y, **options))


def margin(output, target):
    others = [output[0, c] for c in range(output.shape[1]) if c != target[0]]
    return output[0, target[0]] - torch.stack(others).logsumexp(0)


def exact_roots(loss):
    """The columns of the square root of one example's Hessian in its outputs."""

    def roots(output, target):
        hessian = torch.autograd.functional.hessian(lambda o: loss(o, target).sum(), output)
        values, vectors = torch.linalg.eigh(hessian.reshape(output.numel(), -1))
        return [column.view(output.shape) for column in (vectors * values.clamp(0).sqrt()).T]

    return roots


def empirical_roots(loss):
    return lambda output, target: [torch.func.grad(lambda o: loss(o, target).sum())(output)]


def kronecker_scores(
    model,
    train,
    test,
    roots,
    loss=F.cross_entropy,
    damping=None,
    fit=None,
    keep=None,
    kind="ekfac",
    rank=None,
):
    """`[n_train, n_test]`, with each block's curvature as a dense matrix from a Kronecker product.

    `keep(inputs, target)` gives the positions of one example that are not padding.
    """
    model = as_float64(model)
    layers = {k: m for k, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    parameters = dict(model.named_parameters())
    seen = {}
    hooks = [
        module.register_forward_hook(lambda m, args, out, k=k: seen.update({k: (args[0], out)}))
        for k, module in layers.items()
    ]
    x, y = fit or train
    fisher_rows, a_rows, s_rows = [], {k: [] for k in layers}, {k: [] for k in layers}
    for i in range(len(y)):
        output = call(model, row(x, i))
        for column, v in enumerate(roots(output.detach(), row(y, i))):
            wanted = [*parameters.values(), *(seen[k][1] for k in layers)]
            found = torch.autograd.grad(output, wanted, v, retain_graph=True)
            fisher_rows.append([g.flatten() for g in found[: len(parameters)]])
            for (k, module), s in zip(layers.items(), found[len(parameters) :], strict=True):
                a, s = _rows_of(module, seen[k][0].detach(), s)
                if keep and len(a) > 1:
                    kept = keep(row(x, i), row(y, i))
                    a, s = a[kept], s[kept]
                a_rows[k] += [a] if column == 0 else []
                s_rows[k].append(s)
    for hook in hooks:
        hook.remove()
    fisher = dict(zip(parameters, map(torch.stack, zip(*fisher_rows, strict=True)), strict=True))
    sides = [fisher, *(loop_gradients(model, *data, loss) for data in (train, test))]

    blocks = []
    for k, module in layers.items():
        groups = getattr(module, "groups", 1)
        a_groups, s_groups = (torch.cat(rows[k]).chunk(groups, 1) for rows in (a_rows, s_rows))
        matrices = [_with_bias(side, k, module).chunk(groups, 1) for side in sides]
        for a, s, *rows in zip(a_groups, s_groups, *matrices, strict=True):
            a = a if module.bias is None else F.pad(a, (0, 1), value=1)
            q_s, q_a = (torch.linalg.eigh(m.T @ m).eigenvectors.contiguous() for m in (s, a))
            fitted, left, right = (r.flatten(1) for r in rows)
            basis = torch.kron(q_s, q_a)
            values = (fitted @ basis).square().sum(0) / len(y)
            if kind == "kfac":
                whole = len(a) / len(y) * torch.kron(s.T @ s / len(a), a.T @ a / len(a))
                values = (basis * (whole @ basis)).sum(0)
            values = values.reshape(len(q_s), len(q_a)).clone()
            for table in (values, values.T) if rank else ():
                table[:-rank] = table[:-rank].mean(0)
            curvature = basis * values.flatten() @ basis.T
            blocks.append((curvature, left, right))
    for name in parameters:
        if name.rpartition(".")[0] not in layers:
            fitted, left, right = (side[name] for side in sides)
            blocks.append((torch.diag(fitted.square().sum(0) / len(y)), left, right))
    return sum(dense_scores(*block, damping) for block in blocks)


def _rows_of(module, inputs, gradients):
    if isinstance(module, nn.Linear):
        return inputs.flatten(0, -2), gradients.flatten(0, -2)
    patches = F.unfold(inputs, module.kernel_size, module.dilation, module.padding, module.stride)
    return patches[0].T, gradients[0].flatten(1).T


def _with_bias(gradients, name, module):
    prefix = f"{name}." if name else ""
    weight = gradients[f"{prefix}weight"].unflatten(1, (len(module.weight), -1))
    if module.bias is None:
        return weight
    return torch.cat([weight, gradients[f"{prefix}bias"][..., None]], 2)


def class_means(scores, train_labels, test_labels):
    return torch.tensor(
        [
            [scores[train_labels == a][:, test_labels == b].mean() for b in test_labels.unique()]
            for a in train_labels.unique()
        ],
        dtype=torch.float64,
    )


def flat_gradients(model, data, loss=F.cross_entropy, forward=call):
    return torch.cat(list(loop_gradients(model, *data, loss, forward).values()), 1)


def dense_ggn(model, data, loss=F.cross_entropy, forward=call):
    """The mean of JᵀHJ, with each example's Jacobian and Hessian in the outputs written out."""
    model, (x, y), total = as_float64(model), data, 0
    parameters = [p for p in model.parameters() if p.requires_grad]
    for i in range(len(y)):
        output = forward(model, row(x, i))
        jacobian = torch.stack([_flat_gradient(value, parameters) for value in output.flatten()])
        hessian = torch.autograd.functional.hessian(
            lambda o, i=i: loss(o, row(y, i)).sum(), output.detach()
        )
        total = total + jacobian.T @ hessian.reshape(output.numel(), -1) @ jacobian
    return total / len(y)


def dense_hessian(model, data, loss=F.cross_entropy, forward=call, step=1e-6):
    """By central differences of the gradient, so that it owes nothing to a second derivative."""
    model, (x, y) = as_float64(model), data
    parameters = [p for p in model.parameters() if p.requires_grad]

    def gradient():
        total = sum(loss(forward(model, row(x, i)), row(y, i)).sum() for i in range(len(y)))
        return _flat_gradient(total / len(y), parameters)

    rows = []
    for values in (p.data.view(-1) for p in parameters):
        for k, value in enumerate(values.tolist()):
            sides = []
            for moved in (value + step, value - step):
                values[k] = moved
                sides.append(gradient())
            values[k] = value
            rows.append((sides[0] - sides[1]) / (2 * step))
    return torch.stack(rows)


def dense_scores(curvature, left, right, damping=None):
    shift = max(0.1 * curvature.diagonal().mean(), 1e-12) if damping is None else damping
    damped = curvature + shift * torch.eye(len(curvature), dtype=torch.float64)
    return left @ torch.linalg.solve(damped, right.T) / len(left)


def _flat_gradient(value, parameters):
    parts = torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([part.to_dense().flatten() for part in parts])


def folded(out, a, s, scales, first):
    """`out`, with each scaled aᵀs added element by element to its bucket."""
    elements = (a.double().mT @ s.double() * scales).flatten(1).cpu()
    count, numbers = out.shape[1], range(first, first + elements.shape[1])
    buckets = torch.tensor([(e + (e // count) ** 2 * 0x9E3779B1) % count for e in numbers])
    return out.cpu().double().index_add(1, buckets, elements)


def signed_sums(codes, levels):
    signs = [(codes.cpu() // 2**bit % 2).double() * 2 - 1 for bit in range(8)]
    return torch.cat(signs, 1) @ levels.cpu().double().T
