"""Each fast rule over shapes and options, against the loop, with nothing on the fallback."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests import zoo
from tests.gradients.exactness import assert_exact

pytestmark = pytest.mark.usefixtures("no_fallback")
SIZES = st.lists(st.integers(1, 4), max_size=2)


def check(function, x, tolerance=1e-11, **parts):
    """`function(net, x)` on random parameters, under a head."""
    body = zoo.Net(function, **parts).double()
    for parameter in body.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = x.double() if x.is_floating_point() else x
    head = nn.Linear(body.eval()(x)[0].numel(), 3).double()
    model = zoo.Net(lambda n, x: n.head(n.body(x).reshape(len(x), -1).sin()), body=body, head=head)
    assert_exact(model, x, torch.arange(len(x)) % 3, tolerance=tolerance)


def weight(*shape):
    return nn.Parameter(torch.randn(shape))


LINEAR_MAPS = {
    "linear": lambda x, w, b: F.linear(x, w, b),
    "transposed twice": lambda x, w, b: x @ w.T + b,
    "stored transposed": lambda x, w, b: torch.matmul(x, w.view(w.shape[::-1])),
    "addmm": lambda x, w, b: torch.addmm(b, x.flatten(0, -2), w.view(w.shape[::-1])),
    "from the left": lambda x, w, b: (w @ x[..., None, :].mT).mT,
    "on the batch's columns": lambda x, w, b: torch.mm(w, x.flatten(0, -2).T).T,
    "a block of rows": lambda x, w, b: F.linear(x, w[1:], b[1:]),
    "a block, transposed": lambda x, w, b: x @ w[:-1].T,
    "blocks on two inputs": lambda x, w, b: F.linear(x, w[:1]) * F.linear(x.cos(), w[1:]),
    "one row": lambda x, w, b: x @ w[1],
    "some columns": lambda x, w, b: F.linear(x[..., ::2], w[:, ::2], b),
    "twice": lambda x, w, b: F.linear(x, w, b) * F.linear(x.cos(), w, b),
    "there and back": lambda x, w, b: F.linear(x, w, b).tanh() @ w,
    "computed": lambda x, w, b: F.linear(x, F.normalize(w) * b[:, None], b.exp()),
    "direct and computed": lambda x, w, b: F.linear(x, w, b) * F.linear(x, w.square()),
}


@pytest.mark.parametrize("name", LINEAR_MAPS)
@settings(max_examples=8)
@given(st.integers(1, 5), SIZES, st.sampled_from([2, 3, 40]), st.sampled_from([2, 3, 50]))
def test_linear_maps(name, count, positions, p, q):
    def function(net, x):
        return LINEAR_MAPS[name](x, net.w / p if name == "computed" else net.w, net.b).reshape(
            len(x), -1
        )

    check(function, torch.randn(count, *positions, p) / p, w=weight(q, p), b=weight(q))


@settings(max_examples=40)
@given(st.data())
def test_transposed_convolutions(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))

    def sizes(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * axes))

    stride, dilation = sizes(1, 3), sizes(1, 2)
    layer = getattr(nn, f"ConvTranspose{axes}d")(
        groups * data.draw(st.sampled_from([1, 2, 12])),
        groups * data.draw(st.sampled_from([1, 3])),
        sizes(1, 3),
        stride,
        sizes(0, 1),
        tuple(
            data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)
        ),
        groups,
        data.draw(st.booleans()),
        dilation,
    )
    check(lambda n, x: n.layer(x), torch.randn(4, layer.in_channels, *sizes(3, 4)), layer=layer)


EMBEDDINGS = {
    "alone": lambda n, x: n.table(x),
    "indexed": lambda n, x: n.table.weight[-1 - x],
    "twice": lambda n, x: n.table(x) * n.table(x // 2),
    "time first": lambda n, x: n.table(x.movedim(0, -1)).movedim(-2, 0),
    "tied to a head": lambda n, x: F.linear(n.table(x).tanh(), n.table.weight, n.bias),
    "tied to a bare product": lambda n, x: n.table(x).tanh() @ n.table.weight.T,
    "tied to a soft lookup": lambda n, x: (
        n.table(x) * (F.one_hot(x, len(n.bias)).double() @ n.table.weight)
    ),
    "tied to a computed head": lambda n, x: F.linear(n.table(x), F.normalize(n.table.weight)),
    "constant indices too": lambda n, x: n.table(x) * n.table(torch.tensor([1], device=x.device)),
    "scaled table": lambda n, x: F.embedding(x, 2 * n.table.weight),
}


@pytest.mark.real_device("sparse gradients", "[alone]")
@pytest.mark.parametrize("name", EMBEDDINGS)
@settings(max_examples=8)
@given(
    st.integers(1, 6),
    SIZES,
    st.sampled_from([2, 5, 60]),
    st.sampled_from([None, 0, -1]),
    st.booleans(),
)
def test_embeddings(name, count, positions, rows, padding, sparse):
    table = nn.Embedding(rows, 3, padding, sparse=sparse and name == "alone")
    check(
        EMBEDDINGS[name], torch.randint(rows, (count, *positions)), table=table, bias=weight(rows)
    )


@settings(max_examples=60)
@given(st.data(), st.integers(1, 4), st.lists(st.integers(2, 4), min_size=1, max_size=3))
def test_norms(data, count, sizes):
    eps, trailing = (
        data.draw(st.sampled_from([1e-5, 0.3])),
        sizes[data.draw(st.integers(0, len(sizes) - 1)) :],
    )
    instance = getattr(nn, f"InstanceNorm{len(sizes)}d")
    norms = [
        nn.LayerNorm(trailing, eps, bias=data.draw(st.booleans())),
        nn.RMSNorm(trailing, data.draw(st.sampled_from([None, eps]))),
        nn.GroupNorm(data.draw(st.sampled_from([1, 2, 6])), 6, eps),
        instance(6, eps, affine=True, track_running_stats=data.draw(st.booleans())),
        getattr(nn, f"BatchNorm{len(sizes)}d")(6, eps),
        nn.PReLU(data.draw(st.sampled_from([1, 6]))),
    ]
    norm = zoo.with_statistics(data.draw(st.sampled_from(norms)))
    check(lambda n, x: n.norm(x), torch.randn(count, 6, *sizes), norm=norm)


BARE = {
    "added": lambda x, w: x + w,
    "added from the left": lambda x, w: torch.add(w, x, alpha=2),
    "subtracted": lambda x, w: (x - w) * (w - x.cos()),
    "added in place": lambda x, w: x.clone().add_(w, alpha=-3),
    "multiplied": lambda x, w: w * x * w,
    "multiplied in place": lambda x, w: x.clone().mul_(w).relu_(),
    "dividing": lambda x, w: x / (w.square() + 1),
    "offset gain": lambda x, w: x * (1 + w.type_as(x)),
    "masked": lambda x, w: (x > 0) * w,
    "chosen": lambda x, w: torch.where(x > 0, w, x) * w.masked_fill(x < -0.5, 2),
    "expanded": lambda x, w: torch.cat([w.expand(x.shape), x], 1),
    "expanded as": lambda x, w: torch.where(x > 0, w.expand_as(x), x),
    "repeated": lambda x, w: torch.stack([w.expand(1, *x.shape[1:]).repeat(len(x), 1, 1), x], 1),
    "added to zeros": lambda x, w: torch.maximum(
        torch.zeros(x.shape, dtype=w.dtype, device=x.device) + w, x
    ),
}


@pytest.mark.parametrize("name", BARE)
@settings(max_examples=10)
@given(st.tuples(*[st.integers(1, 4)] * 3), st.lists(st.booleans(), max_size=2), st.booleans())
def test_bare_parameters(name, shape, varies, has_batch_axis):
    own = [size if kept else 1 for size, kept in zip(shape[::-1], varies, strict=False)][::-1]
    own = [1, *own] if has_batch_axis and len(own) == 2 else own
    check(lambda n, x: BARE[name](x, n.w), torch.randn(shape), w=weight(*own))


@settings(max_examples=30)
@given(st.data(), st.integers(1, 4), st.integers(1, 4))
def test_multihead_attention(data, count, length):
    options = {
        name: data.draw(st.booleans())
        for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")
    }
    keys, need_weights = (
        data.draw(st.sampled_from(["self", "other", "two", "narrow"])),
        data.draw(st.booleans()),
    )
    width = 3 if keys == "narrow" else 4
    attention = nn.MultiheadAttention(4, 2, 0.5, kdim=width, vdim=width, **options)

    def function(net, x):
        padding = (x[..., 0] > 0.5) & (torch.arange(length, device=x.device) > 0)
        q = x if options["batch_first"] else x.transpose(0, 1)
        k = q if keys == "self" else q.cos()[..., :width]
        out = net.attention(q, k, k.sin() if keys == "two" else k, padding, need_weights)[0]
        return out if options["batch_first"] else out.transpose(0, 1)

    check(function, torch.randn(count, length, 4), attention=attention)


@pytest.mark.parametrize("count", [1, 3, 4, 6])
@pytest.mark.parametrize("length", [1, 3, 4, 6])
@pytest.mark.parametrize("form", ["row", "vector", "column", "expanded", "sliced"])
def test_positions_that_the_batch_shares(form, length, count):
    def function(net, x):
        ids = torch.arange(length, device=x.device)
        if form == "column":
            return (x.transpose(0, 1) + net.table(ids[:, None])).transpose(0, 1)
        if form == "sliced":
            return x + net.table.weight[:length]
        return x + net.table(
            {"row": ids[None], "vector": ids, "expanded": ids.expand(len(x), -1)}[form]
        )

    check(function, torch.randn(count, length, 2), table=nn.Embedding(9, 2))


@settings(max_examples=60)
@given(st.data())
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_convolutions_of_every_kind_take_the_fast_path(data):
    axes = data.draw(st.sampled_from([2, 2, 2, 1, 3]))

    def sizes(least, most):
        return data.draw(st.tuples(*[st.integers(least, most)] * axes))

    groups = data.draw(st.integers(1, 3))
    padding = data.draw(st.sampled_from(["same", "valid", sizes(0, 2)]))
    layer = getattr(nn, f"Conv{axes}d")(
        groups * data.draw(st.sampled_from([1, 2, 24])),
        groups * data.draw(st.sampled_from([1, 3, 40])),
        sizes(1, 3),
        stride=1 if padding == "same" else sizes(1, 3),
        padding=padding,
        dilation=sizes(1, 2),
        groups=groups,
        bias=data.draw(st.booleans()),
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "circular", "replicate"])),
    )
    x, y = zoo.labelled(4, layer.in_channels, *sizes(5, 6))
    head = nn.Linear(layer(x)[0].numel(), 3)
    assert_exact(nn.Sequential(layer, nn.Tanh(), nn.Flatten(), head).double(), x, y)


@pytest.mark.parametrize("shape", [(4,), (4, 5), (4, 3, 2), (4, 2, 3, 2)])
def test_batch_norm_takes_the_fast_path(shape):
    norm = [nn.BatchNorm1d, nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d][len(shape) - 1](4, 0.3)
    model = nn.Sequential(norm, nn.Tanh(), nn.Flatten(), nn.Linear(torch.Size(shape).numel(), 3))
    assert_exact(zoo.with_statistics(model).double(), *zoo.labelled(5, *shape))
