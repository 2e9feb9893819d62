import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gengap_fast import gradient_gram
from tests import zoo
from tests.gradients.exactness import assert_exact
from tests.oracles import assert_close, gram_of, loop_gradients, loop_gram


@pytest.mark.parametrize("name", zoo.AWKWARD)
@pytest.mark.parametrize("batch_size", [None, 2])
def test_awkward_models_match_the_loop(looped, name, batch_size):
    build, shape, slow = zoo.AWKWARD[name]
    assert_exact(build().double(), *zoo.labelled(7, *shape), batch_size=batch_size)
    assert looped == set(slow)


def test_an_input_that_is_overwritten_after_use():
    def function(overwrite):
        def forward(net, x):
            h = net.a(x).tanh() * 2
            return net.c(h.add_(net.b(h)) if overwrite else h + net.b(h))

        return forward

    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4), "c": nn.Linear(4, 3)}
    data = zoo.labelled(5, 4)
    expected = loop_gram(zoo.Net(function(False), **parts), *data)
    assert_close(gradient_gram(zoo.Net(function(True), **parts).double(), data), expected, 1e-12)


@pytest.mark.parametrize("count", [9, 150])
def test_rows_that_are_in_order_on_the_first_examples_tried_and_not_on_others(count):
    def sorting(net, x):
        order = x[:, 0].argsort()
        return net.a(x[order])[order.argsort()]

    model, (x, y) = zoo.Net(sorting, a=nn.Linear(4, 3)).double(), zoo.labelled(count, 4)
    x[:, 0] = torch.linspace(0, 1, count)
    # With 150 examples, these two get the same weight in the first of two passes.
    x[[1, 65 % count]] = x[[65 % count, 1]]
    assert_exact(model, x, y)


def test_rows_with_no_gradient_on_the_first_examples_tried():
    def gated(net, x):
        return net.b((net.a(x.transpose(0, 1)).tanh() * x[:, 0, :1].relu()).mean(0))

    model = zoo.Net(gated, a=nn.Linear(4, 4), b=nn.Linear(4, 3)).double()
    x, y = zoo.labelled(9, 3, 4)
    x[:, 0, 0] = torch.tensor([-1, 1, 1, 1, -1, 1, 1, 1, -1])
    assert_exact(model, x, y)


def test_a_branch_that_only_some_batches_take():
    def branching(net, x):
        h = net.a(x)
        if x.shape[1] == 2:
            h = net.c(h)
        if x.shape[1] == 3:
            h = h @ net.a.weight
        return net.b(h.tanh().mean(1))

    model = zoo.Net(
        branching, a=nn.Linear(40, 40), b=nn.Linear(40, 3), c=nn.Linear(40, 40)
    ).double()
    batches = [zoo.labelled(3, length, 40) for length in (4, 2, 3, 1)]
    parts = [loop_gradients(model, *batch) for batch in batches]
    expected = gram_of({name: torch.cat([part[name] for part in parts]) for name in parts[0]})
    assert_close(gradient_gram(model, batches), expected, 1e-12)
    assert_close(gradient_gram(model, batches[:2], batches[2:]), expected[:6, 6:], 1e-12)


def test_a_parameter_that_the_loss_uses():
    model, (x, y) = zoo.mlp().double(), zoo.labelled(5, 6)
    expected = loop_gradients(model, x, y)
    expected["0.weight"] += 2 * model[0].weight.detach().flatten()

    def decayed(output, target):
        return F.cross_entropy(output, target) + model[0].weight.square().sum()

    assert_close(gradient_gram(model, (x, y), loss=decayed), gram_of(expected), 1e-12)


def _batch_statistics(net, x):
    return net.b(F.batch_norm(net.a(x), None, None, training=True))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (_batch_statistics, "Examples interact"),
        (lambda net, x: net.b(net.a(x - x.mean(0))), "Examples interact"),
        (lambda net, x: net.b(net.a(x + 1e-3 * x.mean(0))), "Examples interact"),
        (lambda net, x: net.b(net.a(x).cumsum(0)), "Examples interact"),
        (lambda net, x: net.b(net.a(x)) / len(x), "Examples interact"),
        (lambda net, x: F.pad(net.b(x - x.mean(0)), (0, 1), value=-1e9), "Examples interact"),
        (
            lambda net, x: net.b(F.dropout(net.a(x.repeat(1, 9).view(-1, 9, 4))).mean(1)),
            "each time",
        ),
        (lambda net, x: checkpoint(net.b, net.a(x), use_reentrant=True), "use_reentrant=False"),
    ],
)
def test_models_with_no_gradient_of_one_example_are_refused(function, message):
    model, data = zoo.Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 3)), zoo.labelled(6, 4)
    with pytest.raises(ValueError, match=message) as caught:
        gradient_gram(model, data)
    if "batch_size=1" in str(caught.value):
        assert_close(gradient_gram(model, data, batch_size=1), loop_gram(model, *data), 1e-5)
    else:
        with pytest.raises(ValueError, match=f"{message}|more than 1 value per channel"):
            gradient_gram(model, data, batch_size=1)


def test_a_head_of_zeros_hides_nothing():
    model = zoo.Net(lambda n, x: n.b(n.step(n.a(x))), a=nn.Linear(4, 20), b=nn.Linear(20, 3))
    nn.init.zeros_(model.b.weight)
    model.step, data = lambda h: h - 0.5 * h.mean(0).detach(), zoo.labelled(6, 4)
    assert_exact(model.double(), *data)
    model.step = F.dropout
    with pytest.raises(ValueError, match="each time"):
        gradient_gram(model, data)


def test_interaction_shows_although_the_largest_example_has_no_company():
    model = zoo.Net(lambda net, x: net.a(x - x.mean((0, 1))).sum(1), a=nn.Linear(4, 3))
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(model, [zoo.labelled(4, 2, 4), zoo.labelled(1, 5, 4)])


def test_a_centred_model_whose_output_is_all_rounding():
    net = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 1))
    start = copy.deepcopy(net).requires_grad_(False)
    net[0].weight.data *= 1 + 1e-7
    model = zoo.Net(lambda m, x: m.net(x) - m.start(x), net=net, start=start)
    x, y = zoo.labelled(6, 64)
    expected = loop_gram(net, x, y, scalar=lambda output, _: output)
    assert_close(gradient_gram(model, x, of="output"), expected, 1e-5)


def test_a_model_that_takes_one_example_only():
    model = zoo.Net(lambda net, x: net.a(x.view(1, 4)), a=nn.Linear(4, 3)).double()
    assert_exact(model, *zoo.labelled(5, 4), batch_size=1)


@pytest.mark.parametrize("batch_size", [None, 1])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True)])
def test_a_norm_before_tokens_against_finite_differences(norm, batch_size):
    """On one example, autograd itself is wrong here, and so the loop cannot be the judge."""
    stem = nn.Sequential(nn.Conv2d(1, 4, 1), nn.PReLU(), zoo.with_statistics(norm))
    model = zoo.Net(
        lambda net, x: net.head(net.stem(x).flatten(2).transpose(1, 2)).tanh().sum((1, 2)),
        stem=stem,
        head=nn.Linear(4, 2),
    )
    model, x = model.double().eval(), torch.randn(4, 1, 3, 3, dtype=torch.float64)
    for name, parameter in model.named_parameters():
        slopes = []
        for value in parameter.data.view(-1):
            value += 1e-6
            above = model(x)
            value -= 2e-6
            slopes.append((above - model(x)).detach() / 2e-6)
            value += 1e-6
        rows = torch.stack(slopes, 1)
        gram = gradient_gram(model, x, of="output", params=name, batch_size=batch_size)
        assert_close(gram, rows @ rows.T, 1e-6)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.real_device("nested tensors")
def test_a_frozen_encoder_zeroes_its_padding_as_it_does_for_the_user():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = zoo.Net(
        lambda net, x, mask: net.head(net.encoder(x, src_key_padding_mask=mask).mean(1)),
        encoder=nn.TransformerEncoder(layer, 1).requires_grad_(False),
        head=nn.Linear(4, 3),
    ).double()
    x, y = zoo.labelled(5, 6, 4)
    assert_exact(model, (x, torch.arange(6) >= torch.tensor([[6], [2], [3], [6], [4]])), y)


def test_rows_that_are_looked_up_by_the_data():
    table = torch.randn(3, 4).double()
    model = zoo.Net(
        lambda net, x: F.embedding(x, net.a(table.to(x.device))), a=nn.Linear(4, 3)
    ).double()
    assert_exact(model, torch.arange(9) // 3, torch.arange(9) % 3, batch_size=3)


def test_a_model_with_nothing_to_differentiate():
    model, data = zoo.mlp().double(), zoo.labelled(3, 6)
    expected = loop_gram(model, *data)
    model.requires_grad_(False)
    with pytest.raises(ValueError, match="no parameter that requires a gradient"):
        gradient_gram(model, data)
    assert_close(gradient_gram(model, data, params="*"), expected, 1e-12)


def test_a_distributed_wrapper(looped, tmp_path):
    model, data = zoo.mlp().double(), zoo.labelled(5, 6)
    expected = loop_gradients(model, *data)
    torch.distributed.init_process_group(
        "gloo", f"file://{tmp_path}/rendezvous", rank=0, world_size=1
    )
    try:
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
        rows = expected["2.weight"]
        assert_close(gradient_gram(wrapped, data, params="2.weight"), rows @ rows.T, 1e-12)
        # Training goes on: DDP is not left waiting for a backward pass.
        wrapped(data[0].double()).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert not looped
