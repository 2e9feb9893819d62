"""Random compositions of what models really do to their rows, for the property test."""

import itertools
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gengap_fast import gradient_gram
from tests.oracles import gram_of, loop_gradients

WIDTH, CLASSES = 4, 3


class Backward(torch.autograd.Function):
    """The identity, with any function as its backward pass."""

    @staticmethod
    def forward(context, values, function):
        context.function = function
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        return context.function(gradient), None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.flatten(0, -2).T @ x.flatten(0, -2)


def hooked(values, hook):
    if values.requires_grad:
        values.register_hook(hook)
    return values


def tokens(h):
    return h.reshape(-1, WIDTH)


def sorted_rows(s, rows):
    order = rows.flatten(1)[:, 0].argsort()
    return s.a(rows[order])[order.argsort()]


def experts(s, rows):
    out, first = torch.zeros_like(rows), rows.flatten(1)[:, 0] > s.level
    for expert, mask in ((s.a, first), (s.b, ~first)):
        if mask.any() or s.number % 2:
            out[mask] = expert(rows[mask])
    return out


def optional_context(s, h):
    both = s.a(torch.cat([h[:, 0], tokens(h)]))
    return both[: len(h), None] + both[len(h) :].view(h.shape) * (h[:, :1, :1] > s.level)


def with_a_node_hook(s, h):
    out = s.a(tokens(h))
    if out.requires_grad:
        out.grad_fn.register_hook(lambda found, _: tuple(g if g is None else 2 * g for g in found))
    return out.view(h.shape)


def per_example_norm(gradient):
    return gradient / (gradient.flatten(1).norm(dim=1)[:, None, None] + 0.1)


def served(s, h):
    wants = h[:, 0, 0] > s.level
    return (wants & (wants.cumsum(0) <= s.number))[:, None, None]


def by_priority(s, h):
    scores = h[:, 0, 0]
    kept = scores.topk(min(len(h), 3 * s.number)).indices
    return s.a(h) * torch.zeros_like(scores).index_fill(0, kept, 1).add(1)[:, None, None]


def straight_through(value, gradient_from):
    return value.detach() + (gradient_from - gradient_from.detach())


# Each maps `[examples, positions, WIDTH]` to the same, one example apart from the others.
APART = {
    "linear": lambda s, h: s.a(h),
    "relu": lambda s, h: s.a(h).relu_(),
    "norm": lambda s, h: s.norm(h),
    "gain": lambda s, h: h * s.w[0] + s.w[1],
    "convolution": lambda s, h: s.convolution(h.mT).mT,
    "attention": lambda s, h: F.scaled_dot_product_attention(s.a(h), s.b(h), h),
    "einsum": lambda s, h: torch.einsum("btp,qp->btq", h, s.w),
    "lookup": lambda s, h: h + F.embedding((h[..., 0] > 0).long() + (h[..., 1] > 0), s.w),
    "time first": lambda s, h: s.a(h.transpose(0, 1).contiguous()).transpose(0, 1),
    "flattened": lambda s, h: s.a(tokens(h)).view(h.shape),
    "flattened time first": lambda s, h: (
        s.a(tokens(h.transpose(0, 1))).view(-1, len(h), WIDTH).transpose(0, 1)
    ),
    "squeezed": lambda s, h: h + s.a(h.mean(1, keepdim=True).squeeze()).softmax(1)[:, None],
    "reversed": lambda s, h: s.a(h.flip(0)).flip(0),
    "rolled": lambda s, h: s.a(h.roll(s.number, 0)).roll(-s.number, 0),
    "chunked": lambda s, h: torch.cat([s.a(part) for part in h.split(s.number)]),
    "in halves": lambda s, h: torch.cat([s.a(part) for part in h.chunk(2)[::-1]][::-1]),
    "chunked tokens": lambda s, h: torch.cat(
        [s.a(part) for part in tokens(h).split(s.number + 2)]
    ).view(h.shape),
    "sorted": sorted_rows,
    "sorted tokens": lambda s, h: sorted_rows(s, tokens(h)).view(h.shape),
    "experts": experts,
    "experts for tokens": lambda s, h: experts(s, tokens(h)).view(h.shape),
    "optional context": optional_context,
    "gated": lambda s, h: s.a(h) * (h[..., :1] > s.level) + h,
    "first position": lambda s, h: h + s.a(h.transpose(0, 1))[0][:, None],
    "twice": lambda s, h: s.a(s.a(h).tanh()),
    "there and back": lambda s, h: s.a(h).tanh() @ s.a.weight,
    "siamese": lambda s, h: h + s.a(h + 0.01).tanh() - s.a(h).tanh(),
    "shared table": lambda s, h: h @ s.a(torch.eye(WIDTH).to(h)),
    "class token": lambda s, h: h + s.a(s.w[:1].expand(len(h), -1, -1)),
    "computed weight": lambda s, h: F.linear(h, F.normalize(s.w), s.a.bias),
    "checkpointed": lambda s, h: checkpoint(s.a, h, use_reentrant=False),
    "detached gate": lambda s, h: s.a(h) * s.b(h).sigmoid().detach(),
    "scaling hook": lambda s, h: hooked(s.a(h), lambda g: 0.3 * g),
    "clipping hook": lambda s, h: hooked(s.a(h), lambda g: g.clamp(-0.1, 0.1)),
    "hook on a node": with_a_node_hook,
    "module's hook": lambda s, h: s.with_hook(h * s.w[0]),
    "reversed gradient": lambda s, h: Backward.apply(s.a(h), torch.neg),
    "normalized gradient": lambda s, h: Backward.apply(s.a(h), per_example_norm),
    "custom product": lambda s, h: Product.apply(h, s.w),
}
# In these, only the gradients depend on the batch.
MIXED_BACKWARD = {
    "centred gradient": lambda s, h: Backward.apply(s.a(h), lambda g: 2 * g - g.mean(0)),
    "gradient over the count": lambda s, h: Backward.apply(s.a(h), lambda g: g / len(g)),
    "clipping by the batch's norm": lambda s, h: hooked(s.a(h), lambda g: g / g.norm().clamp(0.5)),
    "straight through a maximum": lambda s, h: straight_through(
        s.a(h), s.a(h) / h.detach().abs().max()
    ),
    "straight through a mean": lambda s, h: straight_through(s.a(h), s.a(h) + s.a(h).mean(0)),
    "frozen past a capacity": lambda s, h: torch.where(served(s, h), s.a(h), s.a(h).detach()),
}
MIXED = {
    "centred": lambda s, h: s.a(h - 0.5 * h.mean(0)),
    "slightly centred": lambda s, h: s.a(h - 0.01 * h.mean(0).detach()),
    "maximum": lambda s, h: s.a(h / h.abs().max()),
    "rare maximum": lambda s, h: s.a(h / h.abs().max().clamp(1.5 + s.level)),
    "maximum as a number": lambda s, h: s.a(h / max(2.0, float(h.detach().abs().max()))),
    "maximum in NumPy": lambda s, h: s.a(h / max(2.0, abs(h.numpy(force=True)).max())),
    "branch": lambda s, h: s.a(h) if (h > 2).any() else s.b(h),
    "capacity": lambda s, h: s.a(h) * (1 + served(s, h)),
    "priority": by_priority,
    "position": lambda s, h: (
        s.a(h) * (1 + (torch.arange(len(h)).to(h) < 4 * s.number))[:, None, None]
    ),
    "size": lambda s, h: s.a(h) * (1 + (len(h) > 2 * s.number)),
    "neighbour": lambda s, h: s.a(h + 0.1 * h.roll(1, 0)),
    "near duplicates": lambda s, h: (
        s.a(h) / (torch.cdist(h[:, 0], h[:, 0]) < 0.5).sum(1)[:, None, None]
    ),
    "time taken for the batch": lambda s, h: s.a(h.cumsum(0)),
}
STEPS = APART | MIXED_BACKWARD | MIXED


class Step(nn.Module):
    def __init__(self, name, chance):
        super().__init__()
        self.name, self.number, self.level = name, chance.randint(1, 5), chance.uniform(-0.6, 0.9)
        self.a, self.b, self.with_hook = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.with_hook.register_full_backward_hook(lambda _, found, __: (found[0] * 0.5,))
        self.norm, self.convolution = nn.LayerNorm(WIDTH), nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.w = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, h):
        return STEPS[self.name](self, h)


class OddModel(nn.Module):
    def __init__(self, names, chance):
        super().__init__()
        self.steps = nn.ModuleList(Step(name, chance) for name in names)
        for first, second in itertools.pairwise(self.steps):
            if chance.random() < 0.15:
                second.a = first.a
        self.head = nn.Linear(WIDTH, CLASSES)
        if chance.random() < 0.1:
            nn.init.zeros_(self.head.weight)

    def forward(self, h):
        for step in self.steps:
            h = 2 * step(h).tanh() + 0.3 * h
        return self.head(h.mean(1))


class Outcome(NamedTuple):
    is_independent: bool
    verdict: str  # "right", "refused" or "wrong"
    description: str


def alone(model, x):
    """One step cannot take a batch of one, so those models get the example twice."""
    if any(step.name == "squeezed" for step in model.steps):
        return model(torch.cat([x, x]))[:1]
    return model(x)


def try_model(seed):
    chance = random.Random(seed)
    torch.manual_seed(seed)
    names = chance.choices(list(APART), k=chance.randint(1, 4))
    if mixing := chance.choice([None, None, None, MIXED, MIXED_BACKWARD]):
        names = [name for name in names if name != "squeezed"]
        names.insert(chance.randint(0, len(names)), chance.choice(list(mixing)))
    dtype = chance.choice([torch.float64, torch.float32])
    model = OddModel(names, chance).to(dtype)
    # The largest are too many for every one to be checked.
    (count,) = chance.choices([1, 2, 3, 4, 7, 12, 20, 45, 700], [3] * 8 + [1])
    x, y = torch.randn(count, chance.randint(1, 4), WIDTH), torch.randint(CLASSES, (count,))
    batch_size = chance.choice([None, None, None, 1, 2, 3, 8])
    batch_size = batch_size and (batch_size if count < 100 else 12 * batch_size)
    description = f"seed {seed}: {names}, {dtype}, {tuple(x.shape)}, batch_size={batch_size}"
    expected = gram_of(loop_gradients(model, x, y, forward=alone))
    try:
        gram = gradient_gram(model, (x, y), batch_size=batch_size)
    except ValueError as error:
        return Outcome(mixing is not MIXED, "refused", f"{description}: {error}")
    error = float((gram - expected).norm() / expected.norm())
    is_right = error < (1e-10 if dtype == torch.float64 else 1e-4)
    return Outcome(mixing is not MIXED, "right" if is_right else "wrong", f"{description}: {error}")
