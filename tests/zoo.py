"""Small models for the tests, from plain to awkward."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

CLASSES = 3


class Net(nn.Module):
    """Named parts, and a function (self, *inputs) that uses them."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def labelled(count, *shape):
    return torch.randn(count, *shape), torch.arange(count) % CLASSES


def with_statistics(model):
    """Batch norm starts as the identity, which would hide a wrong rule."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_(0, 0.2)
            module.running_var.uniform_(0.5, 1.5)
            for parameter in module.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def mlp():
    return nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 7), nn.ReLU(), nn.Linear(7, 3))


def cnn():
    """For inputs of 2 × 8 × 8."""
    first = [nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    second = [nn.Conv2d(4, 6, 3, bias=False), nn.Tanh(), nn.Dropout(), nn.Flatten()]
    return with_statistics(nn.Sequential(*first, *second, nn.Linear(24, 3)))


def _two(function, **more):
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, CLASSES), **more)


def _add_in_place(net, x):
    out = net.a(x)
    out += x
    return net.b(out.relu_()).mean(1)


def _routed(net, x):
    tokens = x.flatten(0, 1)
    order = tokens[:, 0].argsort()
    return net.b(net.a(tokens[order]).tanh()[order.argsort()].view(x.shape).mean(1))


def _experts(net, x):
    out = torch.zeros_like(x)
    for expert, mask in ((net.a, x[:, 0] > 0), (net.c, x[:, 0] <= 0)):
        out[mask] = expert(x[mask])
    return net.b(out.tanh())


def _tied():
    net = Net(
        lambda n, x: n.head(n.embedding((x > 0).long()).mean(1).tanh()),
        embedding=nn.Embedding(CLASSES, 4),
        head=nn.Linear(4, CLASSES),
    )
    net.head.weight = net.embedding.weight
    return net


def _frozen():
    net = _two(lambda n, x: n.b(n.c(n.a(x)).tanh()), c=nn.Linear(4, 4, bias=False))
    net.unused = nn.Linear(2, 2)
    net.a.weight.requires_grad_(False)
    net.b.bias.requires_grad_(False)
    return net


def _discarded(net, x):
    net.a(x)
    with torch.no_grad():
        gate = net.a(x).sigmoid()
    return net.b(gate * torch.tensordot(x, net.a.weight, 1))


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight**2)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight**2, 2 * weight * (gradient.T @ x)


def _late_fault(net, x):
    hidden = net.a(x)
    if hidden.requires_grad and (x[:, 0] > 50).any():
        hidden.grad_fn.register_hook(
            lambda found, _: tuple(g if g is None else 3 * g for g in found)
        )
    return net.b((hidden / 50).tanh())


def with_a_late_fault():
    """A model and its data, of which the last four examples take a path that no rule can see."""
    torch.manual_seed(0)
    x, y = labelled(24, 4)
    x[20:, 0] += 60
    return _two(_late_fault).double(), (x, y)


# Each is how to build it, the shape of an example, and the parameters that take the fallback.
AWKWARD = {
    "in-place ReLU on a sequence": (
        lambda: _two(lambda n, x: n.b(n.a(x).relu_()).mean(1)),
        (5, 4),
        [],
    ),
    "in-place skip": (lambda: _two(_add_in_place), (5, 4), []),
    "writes to its input": (lambda: _two(lambda n, x: n.b(n.a(x.mul_(2)).tanh())), (4,), []),
    "called twice": (lambda: _two(lambda n, x: n.b(n.a(n.a(x).tanh()).tanh())), (4,), []),
    "time first": (
        lambda: _two(lambda n, x: n.b(n.a(x.transpose(0, 1)).tanh().mean(0))),
        (3, 4),
        [],
    ),
    "time first, as long as the batch": (
        lambda: _two(lambda n, x: n.b(n.a(x.transpose(0, 1)).tanh().mean(0))),
        (7, 4),
        [],
    ),
    "batch and time flattened": (
        lambda: _two(lambda n, x: n.b(n.a(x.flatten(0, 1)).tanh().view(x.shape).mean(1))),
        (5, 4),
        [],
    ),
    "batch in the middle": (
        lambda: _two(lambda n, x: n.b(n.a(x.transpose(0, 1)).tanh().mean((0, 2)))),
        (2, 3, 4),
        [],
    ),
    "only the first position counts": (
        lambda: _two(lambda n, x: n.b(n.a(x.transpose(0, 1)).tanh()[0])),
        (4, 4),
        [],
    ),
    "frames folded into the batch": (
        lambda: with_statistics(
            _two(
                lambda n, x: n.b(n.a(n.c(x.flatten(0, 1)).view(len(x), -1, 4)).mean(1)),
                c=nn.Sequential(nn.Conv2d(1, 2, 2, padding=1), nn.BatchNorm2d(2), nn.Tanh()),
            )
        ),
        (3, 1, 3, 3),
        [],
    ),
    "frozen, unused and bias-free": (_frozen, (4,), []),
    "ends in squeeze": (lambda: _two(lambda n, x: n.b(n.a(x).tanh()).squeeze()), (4,), []),
    "checkpointed": (
        lambda: _two(lambda n, x: n.b(checkpoint(n.a, x.tanh(), use_reentrant=False).relu())),
        (4,),
        [],
    ),
    "keyword arguments": (
        lambda: _two(lambda n, x: n.b(F.linear(input=x, bias=n.a.bias, weight=n.a.weight))),
        (4,),
        [],
    ),
    "rows shared by the batch": (
        lambda: _two(
            lambda n, x: n.b((x * n.a(torch.eye(4).to(x)[None, :3])).tanh().mean(1)),
        ),
        (3, 4),
        [],
    ),
    "routed tokens": (lambda: _two(_routed), (5, 4), []),
    "experts": (
        lambda: _two(_experts, c=nn.Linear(4, 4)),
        (4,),
        [],
    ),
    "tied embedding and head": (_tied, (5,), []),
    "a discarded call and a missed use": (lambda: _two(_discarded), (4,), ["a.weight"]),
    "bare parameter and layer norm": (
        lambda: _two(
            lambda n, x: n.b(n.norm(n.a(x)) * n.gate),
            gate=nn.Parameter(torch.randn(4)),
            norm=nn.LayerNorm(4),
        ),
        (4,),
        [],
    ),
    "custom autograd function": (
        lambda: _two(lambda n, x: n.b(_Square.apply(x, n.a.weight).tanh())),
        (4,),
        ["a.weight"],
    ),
    "weight norm": (
        lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, CLASSES))),
        (4,),
        [],
    ),
    "transposed convolution": (
        lambda: nn.Sequential(nn.ConvTranspose2d(1, 2, 2, 2), nn.Flatten(), nn.Linear(32, 3)),
        (1, 2, 2),
        [],
    ),
    "LSTM": (
        lambda: _two(
            lambda n, x: n.b(n.c(n.a(x))[0][:, -1]), c=nn.LSTM(4, 4, bias=False, batch_first=True)
        ),
        (5, 4),
        [],
    ),
    "attention": (
        lambda: _two(
            lambda n, x: n.b(n.c(*[n.a(x.transpose(0, 1))] * 3)[0].mean(0)),
            c=nn.MultiheadAttention(4, 2, bias=False),
        ),
        (5, 4),
        [],
    ),
}
