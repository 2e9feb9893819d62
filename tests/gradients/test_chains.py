"""Chains of torch's own layers are checked like any model, and images may run channels last."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gengap_fast import gradient_gram
from tests import zoo
from tests.oracles import assert_close, loop_gram


def random_chain(random, x):
    is_plain = random.random() < 0.7

    def norm(channels):
        layer = nn.BatchNorm2d(channels)
        for values in (layer.weight.data, layer.bias.data, layer.running_mean, layer.running_var):
            values.uniform_(0.5, 1.5)
        return layer

    def convolution(channels):
        groups, width = 1 if is_plain else random.choice([1, channels]), random.choice([1, 3, 17])
        options = {
            "stride": 1 if is_plain else random.choices([1, 2], k=2),
            "padding_mode": random.choice(["zeros", "replicate"]),
            "bias": random.random() < 0.5,
        }
        out = width if groups == 1 else channels
        return nn.Conv2d(channels, out, random.choice([1, 3]), padding=1, groups=groups, **options)

    makers = [
        convolution,
        norm,
        lambda _: nn.MaxPool2d(2, ceil_mode=True),
        lambda _: nn.AvgPool2d(3, 2, padding=1, count_include_pad=False),
        lambda _: nn.AdaptiveAvgPool2d(random.choice([1, 2])),
        lambda _: random.choice([nn.GELU, nn.SiLU, nn.Tanh, nn.LeakyReLU, nn.Dropout2d])(),
    ]
    chain = nn.Sequential(convolution(x.shape[1])).eval()
    for make in random.sample([makers[2], *random.choices(makers, k=4)], 5):
        chain.append(make(chain(x).shape[1])).eval()
    return chain.extend([nn.Flatten(), nn.Linear(chain(x)[0].numel(), 3)])


@settings(max_examples=40)
@given(random=st.randoms(use_true_random=True))
def test_random_chains_match_the_loop(random):
    x = torch.randn(4, random.choice([1, 3]), random.choice([1, 6]), 7)
    model, y = random_chain(random, x), torch.arange(4) % 3
    result = gradient_gram(model, (x, y), batch_size=random.choice([1, 3, None]))
    assert_close(result, loop_gram(model, x, y), 1e-5)


def test_pooling_breaks_ties_as_it_does_for_the_user():
    model = nn.Sequential(nn.Conv2d(2, 20, 1), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(80, 3))
    model[0].weight.data[:, 1] = 0
    x, y = torch.randn(5, 2, 4, 4), torch.arange(5) % 3
    x[:, 0] = 1
    assert_close(gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-5)


def pooling_cnn(stride=1):
    layers = nn.Conv2d(1, 16, 3, stride), nn.Tanh(), nn.MaxPool2d((2, 1)), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(416 if stride == 1 else 208, 3))


def test_a_shape_that_torch_gets_wrong_with_channels_last():
    model, x, y = pooling_cnn((1, 2)), torch.randn(8, 1, 28, 4), torch.arange(8) % 3
    assert_close(gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-5)


@pytest.mark.parametrize(("fault", "least"), [(0, 1), (1e-3, 1), (0.5, 3)])
@pytest.mark.host_only("only a CPU changes the layout")
def test_channels_last_is_used_only_if_it_gives_the_same_outputs(monkeypatch, fault, least):
    """Its fault shows in batches of `least` examples or more."""
    sizes, convolve = [], F.conv2d

    def faulty(x, *arguments):
        sizes.append((len(x), x.stride(1) == 1))
        return convolve(x, *arguments) * (1 + fault * (sizes[-1][1] and len(x) >= least))

    model = zoo.Net(lambda net, x: net.layers(x), layers=pooling_cnn())
    x, y = torch.randn(8, 1, 28, 4), torch.arange(8) % 3
    expected = loop_gram(model, x, y)
    monkeypatch.setattr(F, "conv2d", faulty)
    assert_close(gradient_gram(model, (x, y)), expected, 1e-5)
    assert [is_last for size, is_last in sizes if size == 8][-1] == (not fault)


def test_a_model_that_views_its_images_keeps_their_layout():
    layers = pooling_cnn()
    model = zoo.Net(lambda net, x: net.b(net.a(x).view(len(x), -1)), a=layers[:3], b=layers[4])
    x, y = torch.randn(8, 1, 28, 4), torch.arange(8) % 3
    assert_close(gradient_gram(model, (x, y)), loop_gram(model, x, y), 1e-5)


def test_a_chain_that_was_compiled_in_place():
    model, x, y = nn.Sequential(nn.Linear(5, 3)), torch.randn(8, 5), torch.arange(8) % 3
    expected = loop_gram(model, x, y)
    # torch makes no graph of its own modules, but it does replace their call.
    model.compile(backend="eager")
    model(x)
    assert_close(gradient_gram(model, (x, y)), expected, 1e-5)


def test_a_random_loss_is_refused_though_it_spares_the_first_example():
    def loss(output, target):
        return (target * torch.rand_like(output) * output).sum()

    with pytest.raises(ValueError, match="another value each time"):
        gradient_gram(nn.Linear(5, 1), (torch.randn(8, 5), torch.arange(8.0)[:, None]), loss=loss)


def centred(x):
    return x - x.detach().mean(0)


class Centring(nn.Tanh):
    def forward(self, x):
        return centred(x)


def hook_on_all(module, _, out):
    return centred(out) if isinstance(module, nn.Tanh) else None


CHANGES = {
    "subclass": lambda model, _: model.insert(1, Centring()),
    "hook": lambda model, _: model[0].register_forward_hook(lambda m, x, out: centred(out)),
    "pre-hook": lambda model, _: model.register_forward_pre_hook(lambda m, x: centred(*x)),
    "own forward": lambda model, _: setattr(model[1], "forward", centred),
    "class's forward": lambda _, patch: patch.setattr(nn.Tanh, "forward", Centring.forward),
    "batch statistics": lambda model, _: model.insert(
        1, nn.BatchNorm1d(4, track_running_stats=False)
    ),
    "global hook": lambda _, patch: patch.setitem(
        nn.modules.module._global_forward_hooks, -1, hook_on_all
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_chain_is_tested_like_any_model(monkeypatch, change):
    model = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3))
    CHANGES[change](model, monkeypatch)
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(model, (torch.randn(6, 5), torch.arange(6) % 3))


def test_a_forward_function_is_tested_too():
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(nn.Linear(5, 1), torch.randn(6, 5), of=0, forward=lambda m, x: m(centred(x)))


@pytest.mark.parametrize("start", [[], [nn.Flatten()]])
def test_a_convolution_that_takes_the_batch_for_its_channels_is_refused(start):
    x = torch.randn(2, 2, 4) if start else torch.randn(2, 8)
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(nn.Sequential(*start, nn.Conv1d(2, 2, 1)), x, of=0)
