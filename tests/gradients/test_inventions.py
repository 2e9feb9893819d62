"""Models that were made up to break the rules. Each is exact, or is refused with the cause."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from gengap_fast import fallback_parameters, gradient_gram
from tests import zoo
from tests.gradients.exactness import assert_exact, assert_matches, own_loss_gradients
from tests.oracles import loop_gradients


def net(function, **more):
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 3), "w": nn.Parameter(torch.randn(3, 4))}
    return lambda: zoo.Net(function, **parts | {name: build() for name, build in more.items()})


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx, gradient):
        return -2 * gradient


def top_two_experts(n, x):
    tokens = x.flatten(0, 1)
    gates, chosen = F.linear(tokens, n.w).softmax(1).topk(2)
    out = torch.zeros_like(tokens)
    for number, expert in enumerate(n.experts):
        rows, slots = torch.where(chosen == number)
        out.index_add_(0, rows, expert(tokens[rows]).tanh() * gates[rows, slots, None])
    return n.b(out.view(x.shape).mean(1))


def hypernetwork(n, x):
    made = n.maker(n.w[0]).view(4, 4)
    return n.b(F.linear(n.a(x), made, n.maker.bias[:4]).tanh().mean(1))


def latents_that_read_the_data(n, x):
    queries = n.a(n.w).expand(len(x), -1, -1)
    return n.b(F.scaled_dot_product_attention(queries, x, n.a(x), n.w @ n.w.T).mean(1))


def unrolled_with_early_exit(n, x):
    state = n.w[:1].repeat(len(x), 1)
    for step in x.unbind(1):
        active = step[:, 0] > -0.5
        state = state.masked_scatter(active[:, None], n.a(state[active] + step[active]).tanh())
    return n.b(state)


def through_numpy(n, x):
    rows = torch.from_numpy(x.cpu().numpy().reshape(-1, 4).copy()).to(x.device)
    return n.b((n.a(rows) * n.w[0]).tanh().view(x.shape).mean(1))


def writes_into_a_constant(n, x):
    buffer = torch.zeros(len(x), 4, 4, dtype=x.dtype, device=x.device)
    buffer[:, 0] = n.w[0]
    buffer[:, 1:] = n.a(x)
    buffer[:, 1:].mul_(n.w)
    return n.b(buffer.tanh().mean(1))


def changes_its_operand_afterwards(n, x):
    shift = n.w * 2
    h = x + shift
    shift += n.a.bias
    return n.b((n.a(h) * shift).tanh().mean(1))


def in_two_halves(n, x):
    halves = [n.a(part) for part in x.flip(0).split(2)]
    return n.b(torch.cat(halves).flip(0).tanh().mean(1))


def one_table_for_all(n, x):
    table = n.a(torch.eye(4).to(x) * (1 + 0 * x.sum()))
    return n.b((x @ table).tanh().mean(1))


def checkpointed_parametrization(n, x):
    def block(h):
        return F.linear(h + n.w, n.a.weight.tanh(), n.a.bias).sin()

    return n.b(
        checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False).mean(1)
    )


def pruned_and_spectral():
    first, second = nn.Linear(4, 4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    with torch.no_grad():
        prune.l1_unstructured(first, "weight", 0.5)
    return nn.Sequential(first, nn.Tanh(), second)


# Each takes 3 × 4 inputs, and is listed with the parameters that take the fallback.
INVENTIONS = {
    "top two experts": (
        net(top_two_experts, experts=lambda: nn.ModuleList(nn.Linear(4, 4) for _ in range(3))),
        [],
    ),
    "hypernetwork": (net(hypernetwork, maker=lambda: nn.Linear(4, 16)), []),
    "latents that read the data": (net(latents_that_read_the_data), []),
    "unrolled, with early exit": (net(unrolled_with_early_exit), []),
    "through NumPy": (net(through_numpy), []),
    "in two halves, reversed": (net(in_two_halves), []),
    "a reversed gradient on the weight": (
        net(lambda n, x: F.linear(n.a(x).mean(1), _Reversed.apply(n.w))),
        [],
    ),
    "a bias that is also a gain": (net(lambda n, x: n.b(n.a(x).tanh().mean(1) * n.a.bias)), []),
    "one bias for two layers": (
        net(lambda n, x: n.b(n.a(x).mean(1)).tanh() * F.linear(x[:, 0], n.w, n.b.bias)),
        [],
    ),
    "a weight as a kernel too": (
        net(lambda n, x: n.b(F.conv1d(n.a(x).mT, n.a.weight.view(4, 4, 1)).tanh().mean(2))),
        [],
    ),
    "changes its operand afterwards": (net(changes_its_operand_afterwards), []),
    "checkpointed parametrization": (net(checkpointed_parametrization), []),
    "pruned and spectral": (net(lambda n, x: n.b(n.c(x).mean(1)), c=pruned_and_spectral), []),
    "writes into a constant": (net(writes_into_a_constant), ["w"]),
    "one table for all": (net(one_table_for_all), ["a.weight", "a.bias"]),
    "distances to prototypes": (net(lambda n, x: -torch.cdist(n.a(x).mean(1), n.w)), ["w"]),
}


@pytest.mark.parametrize("batch_size", [None, 1, 4])
@pytest.mark.parametrize("name", INVENTIONS)
def test_an_invention_matches_the_loop(name, batch_size):
    build, slow = INVENTIONS[name]
    model, data = build().double(), zoo.labelled(9, 3, 4)
    assert_exact(model, *data, batch_size=batch_size)
    assert list(fallback_parameters(model, data)) == slow


def test_batches_with_as_many_rows_in_another_shape():
    model = net(lambda n, x: n.b(n.a(x.transpose(0, 1)).tanh().mean((0, 2))))().double()
    batches = [zoo.labelled(4, 2, 3, 4), zoo.labelled(5, 3, 2, 4)]
    parts = [loop_gradients(model, *batch) for batch in batches]
    assert_matches(model, batches, {k: torch.cat([p[k] for p in parts]) for k in parts[0]}, 1e-11)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_table_of_classes_that_looks_like_the_first_examples(batch_size):
    def distances(n, x):
        return (n.a(x)[:, None] - n.table(torch.arange(3, device=x.device))).square().sum(2)

    model = net(distances, table=lambda: nn.Embedding(3, 4))().double()
    x, y = torch.randn(9, 4), torch.arange(9) // 3
    expected = loop_gradients(model, x, y, lambda output, label: output[0, label])
    assert_matches(model, (x, y), expected, 1e-11, of="logit", batch_size=batch_size)


def expert_with_a_capacity(n, x):
    h = x.mean(1)
    room = torch.arange(len(h), device=x.device)[:, None] < 1
    return n.b(torch.where(room, n.a(h), h))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (expert_with_a_capacity, "Examples interact"),
        (lambda n, x: n.b(x.mean(1) + n.w[: len(x)]), "Examples interact"),
        (lambda n, x: n.b(n.a(x.mean(1)) / x.abs().max()), "Examples interact"),
        (lambda n, x: n.b(x.mean(1) + n.w[0] * torch.randn(4, device=x.device)), "each time"),
        # So slight that only two plain passes show it. The softmax keeps it from the gradient.
        (lambda n, x: n.b(x.mean(1)) + 1e-3 * torch.rand_like(x[:, 0, :1]), "another result"),
    ],
)
def test_an_invention_with_no_gradient_of_one_example_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        gradient_gram(net(function)(), zoo.labelled(3, 3, 4))


def by_token(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def balancing(labels):
    return 1 / (labels[labels >= 0].bincount(minlength=3) + 1).double()


CLASS_WEIGHTS = torch.arange(1.0, 4).double()
# Under a mean, class weights count: it is over the number of labels.
DEFINITIONS = {
    name: lambda n, z, y, weights=weights: (
        by_token(z, y, weight=weights(y), reduction="sum") / (y >= 0).sum()
    )
    for name, weights in [
        ("weighted", lambda y: CLASS_WEIGHTS),
        ("balanced in each batch", balancing),
    ]
}
# With whether the loss can be split by example.
OWN_LOSSES = {
    "smoothed": (lambda n, z, y: by_token(z, y, label_smoothing=0.1), True),
    "weighted": (lambda n, z, y: by_token(z, y, weight=CLASS_WEIGHTS), True),
    "balanced in each batch": (lambda n, z, y: by_token(z, y, weight=balancing(y)), False),
    "summed": (lambda n, z, y: by_token(z, y, reduction="sum"), True),
    "classes on axis 1": (lambda n, z, y: F.cross_entropy(z.mT, y), True),
    "time first": (lambda n, z, y: by_token(z.transpose(0, 1), y.T), False),
    "only the labelled": (lambda n, z, y: F.cross_entropy(z[y >= 0], y[y >= 0]), False),
    "with a penalty": (lambda n, z, y: by_token(z, y) + 0.1 * z.square().mean(), False),
    "with a penalty in place": (lambda n, z, y: by_token(z, y).add_(z.square().mean()), False),
}


@pytest.mark.parametrize("zero_head", [False, True])
@pytest.mark.parametrize("name", OWN_LOSSES)
@pytest.mark.host_only("its class weights are a constant on the CPU", "[weighted")
def test_a_models_own_loss_is_split_or_taken_one_example_at_a_time(name, zero_head):
    (loss, splits), sizes = OWN_LOSSES[name], []

    def forward(n, x, labels):
        sizes.append(len(x))
        logits = n.b(n.a(x).tanh())
        return types.SimpleNamespace(logits=logits, loss=n.loss(n, logits, labels))

    model, labels = net(forward)().double(), torch.randint(3, (10, 3))
    labels[[1, 2, 5], 0] = -100
    for parameter in model.b.parameters() if zero_head else ():
        parameter.data.zero_()
    data = {"x": torch.randn(10, 3, 4).double(), "labels": labels}
    model.loss = DEFINITIONS.get(name, loss)
    expected, model.loss = own_loss_gradients(model, [data]), loss
    assert_matches(model, data, expected, 1e-11)
    assert (max(sizes) == 10) == splits


@pytest.mark.parametrize("scale", [1, 40])
def test_many_classes_with_confident_examples_in_float32(scale):
    model, y = nn.Linear(300, 300), torch.arange(6) * 7
    model.weight.data, x = scale * torch.eye(300) / 2, F.one_hot(y, 300).float()
    slopes = model.double()(x.double()).detach().softmax(1) * (1 - x)
    slopes -= x * slopes.sum(1, keepdim=True)
    expected = (slopes @ slopes.T) * (x @ x.T + 1)
    torch.testing.assert_close(
        gradient_gram(model.float(), (x, y)).double(), expected, rtol=1e-4, atol=0
    )
