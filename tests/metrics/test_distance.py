import copy
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gengap_fast import layer_angle_distance, layer_geometry, pairwise_angle_distance, zeta
from tests import zoo
from tests.oracles import layer_distance

FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]


def assert_accurate(result, true):
    assert abs(float(result) - true) <= 1e-12 + 1e-6 * true


def perturbed(model, size):
    other = copy.deepcopy(model)
    for parameter in other.parameters():
        parameter.data *= 1 + size * torch.randn_like(parameter)
    return other


def weights(model):
    return {name: p for name, p in model.named_parameters() if p.ndim >= 2}


def assert_layers_match(a, b):
    geometry = layer_geometry(a, b)
    assert geometry.names == tuple(weights(a))
    pairs = zip(weights(a).values(), weights(b).values(), strict=True)
    expected = [layer_distance(v, w) for v, w in pairs]
    for result, true in zip(geometry.distance, expected, strict=True):
        assert_accurate(result, true)
    assert_accurate(layer_angle_distance(a, b), sum(expected))


@pytest.mark.parametrize("build", [zoo.mlp, zoo.cnn])
@pytest.mark.parametrize("dtype", FLOATS)
def test_models_match_float64_layer_by_layer(device, build, dtype):
    assert_layers_match(build().to(device, dtype), build().to(device, dtype))


@pytest.mark.slow
def test_resnet18_matches_float64_layer_by_layer(device):
    from torchvision.models import resnet18

    model = resnet18().to(device)
    assert_layers_match(model, perturbed(model, 1e-6))


@pytest.mark.pretrained
@pytest.mark.parametrize("size", [1e-2, 1e-7])
def test_pretrained_resnet50_against_a_perturbed_copy(size):
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    assert_layers_match(model, perturbed(model, size))


@settings(max_examples=60)
@given(
    st.sampled_from([1, 2, 33, 1000]),
    st.sampled_from([0, 1e-15, 1e-12, 1e-9, 1e-7, 1e-4, 1, 100]),
    st.sampled_from([1, 1 + 1e-12, 1 + 1e-7, 1.01, 3, -1, 1e-3, 1e3]),
    st.sampled_from(FLOATS),
    st.sampled_from(FLOATS[:3]),
)
def test_accurate_however_near_and_however_scaled(kernel_device, size, noise, scale, first, second):
    a = torch.randn(size, dtype=torch.float64).to(kernel_device, first)
    b = (scale * (a.double() + noise * torch.randn(size).to(kernel_device))).to(second)
    assert_accurate(layer_angle_distance(a, b), layer_distance(a, b))
    assert_accurate(layer_angle_distance(b, a), layer_distance(a, b))


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("noise", [0, 1e-9, 1])
@pytest.mark.parametrize(
    "scales", [(1e200, 1e200), (1e-200, 3e-200), (1e300, 1e-300), (1, 1e-170), (1e-310, 1e80)]
)
def test_float64_near_the_ends_of_its_range(device, scales, noise):
    base = torch.randn(100, dtype=torch.float64, device=device)
    a, b = scales[0] * base, scales[1] * (base + noise * torch.randn_like(base))
    geometry = layer_geometry(a, b)
    assert_accurate(geometry.distance, layer_distance(a, b))
    for field, values in {"norm_a": a, "norm_b": b, "euclidean": a - b}.items():
        expected = math.hypot(*values.tolist())
        assert getattr(geometry, field).item() == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("scale", [1e-38, 1e37])
def test_float32_near_the_ends_of_its_range(device, scale):
    a, b = (scale * torch.randn(2, 50, device=device)).unbind()
    assert_accurate(layer_angle_distance(a, b / 7), layer_distance(a, b / 7))


def test_a_hundred_million_small_values():
    a = torch.full((10**8,), 1e-4)
    geometry = layer_geometry(a, 3 * a)
    assert geometry.norm_a.item() == pytest.approx(1e4 * a[0].item(), rel=1e-12)
    assert_accurate(geometry.distance, 0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_weights_are_exactly_zero_apart(kernel_device, dtype):
    model = zoo.cnn().to(kernel_device, dtype)
    distance = layer_angle_distance(model, copy.deepcopy(model).double())
    assert (distance.item(), distance.dtype, distance.shape) == (0, torch.float64, ())
    assert not distance.requires_grad


@pytest.mark.parametrize("dtype", FLOATS[:2])
def test_zero_and_empty_layers(device, dtype):
    zero, one, empty = (t.to(device, dtype) for t in (torch.zeros(3), torch.ones(3), torch.ones(0)))
    geometry = layer_geometry([zero, zero, one, empty], [zero, one, zero, empty])
    assert geometry.distance.tolist() == [0, 1, 1, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_that_are_not_finite_give_nan(device, bad, dtype):
    good = torch.ones(2, 2, dtype=dtype, device=device)
    spoilt = good.clone().index_fill_(0, torch.tensor(0, device=device), bad)
    for other in (good, spoilt, 0 * good):
        assert layer_angle_distance(spoilt, other).isnan()
        assert layer_angle_distance(other, spoilt, tau=0).isnan()
    assert pairwise_angle_distance([good, spoilt]).isnan().tolist() == [[False, True], [True, True]]
    for weight, gradient in ((good, spoilt), (spoilt, good)):
        weight = nn.Parameter(weight)
        weight.grad = gradient
        assert zeta(weight).isnan()


def test_memory_layouts_change_nothing(device):
    a, b = torch.randn(2, 6, 5, 4, 3, device=device)
    last = a.contiguous(memory_format=torch.channels_last)
    shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view_as(a)
    negated = torch.complex(a, -a).conj().imag
    for view in (last, a.mT.contiguous().mT, torch.stack([a, b], -1)[..., 0], shifted, negated):
        assert_accurate(layer_angle_distance(view, b), layer_distance(a, b))
        assert_accurate(layer_angle_distance(b, view), layer_distance(a, b))
    assert_accurate(layer_angle_distance(a.to_sparse(), b), layer_distance(a, b))


def test_geometry_fields():
    geometry = layer_geometry({"w": torch.tensor([[3.0, 0.0]])}, {"w": torch.tensor([[0.0, 4.0]])})
    assert json.loads(json.dumps(geometry.to_dict())) == {
        "names": ["w"],
        "distance": [pytest.approx(math.sqrt(2))],
        "angle": [pytest.approx(math.pi / 2)],
        "euclidean": [5],
        "norm_a": [3],
        "norm_b": [4],
    }


def test_tau_in_each_form():
    a, b = zoo.mlp(), zoo.mlp()
    terms = layer_geometry(a, b).distance.numpy()
    by_name = {"4.weight": 3, "0.weight": 1, "2.weight": 0.5}
    for tau in ([1, 0.5, 3], np.array([1, 0.5, 3]), torch.tensor([1, 0.5, 3]), by_name):
        assert layer_angle_distance(a, b, tau=tau).item() == pytest.approx(terms @ [1, 0.5, 3])
    assert layer_angle_distance(a, b, tau=0.1).item() == pytest.approx(0.1 * terms.sum(), rel=1e-14)


@pytest.mark.parametrize(
    ("tau", "message"),
    [
        ([1, 2], "3 layers"),
        ({"0.weight": 1, "1.weight": 1}, "no entry: '2.weight', '4.weight'.*no layer: '1.weight'"),
        (-1, "not negative"),
        (math.nan, "finite"),
        ("one", "must be a number"),
    ],
)
def test_bad_tau(tau, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer_angle_distance(zoo.mlp(), zoo.mlp(), tau=tau)


def test_all_pairs_of_near_equal_checkpoints(device):
    first = zoo.mlp().to(device)
    models = [first, *(perturbed(first, size) for size in (1e-7, 1e-7, 1))]
    terms = pairwise_angle_distance(models, per_layer=True, tau=[1, 2, 3])
    assert terms.shape == (3, 4, 4)
    for layer, i, j in np.ndindex(terms.shape):
        pair = (list(weights(models[k]).values())[layer] for k in (i, j))
        assert_accurate(terms[layer, i, j], (layer + 1) * layer_distance(*pair))
    total = pairwise_angle_distance(models, tau=[1, 2, 3])
    torch.testing.assert_close(total, terms.sum(0), rtol=1e-14, atol=0)
    assert torch.equal(total, total.T)


def test_a_generator_may_load_each_checkpoint_into_one_module():
    build = zoo.AWKWARD["tied embedding and head"][0]
    checkpoints, model = [build().state_dict() for _ in range(3)], build()

    def loaded():
        for checkpoint in checkpoints:
            model.load_state_dict(checkpoint)
            yield model

    result = pairwise_angle_distance(loaded())
    assert result[0, 1] > 0
    assert torch.equal(result, pairwise_angle_distance(checkpoints))


@pytest.mark.parametrize("models", [[], zoo.mlp(), zoo.mlp().state_dict()])
def test_pairwise_needs_a_list_of_models(models):
    with pytest.raises((ValueError, TypeError), match="Pass a list of models"):
        pairwise_angle_distance(models)


@pytest.mark.parametrize("dtype", FLOATS)
def test_zeta_matches_float64_and_skips_layers_with_no_gradient(device, dtype):
    model = zoo.cnn().to(device, dtype)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    model[4].weight.grad = None
    first, last = (
        w.grad.double().norm() / w.double().norm() for w in (model[0].weight, model[8].weight)
    )
    assert zeta(model, tau=[2, 5, 3]).item() == pytest.approx(
        (2 * first + 3 * last).item(), rel=1e-13
    )


@pytest.mark.real_device("sparse gradients")
def test_zeta_of_a_sparse_gradient_with_repeated_rows():
    embedding = nn.Embedding(10, 3, sparse=True)
    embedding(torch.tensor([1, 1, 4])).square().sum().backward()
    expected = embedding.weight.grad.double().to_dense().norm() / embedding.weight.double().norm()
    assert zeta(embedding).item() == pytest.approx(expected.item(), rel=1e-13)
    assert not embedding.weight.grad.is_coalesced()


def test_zeta_of_huge_float64_weights():
    weight = nn.Parameter(torch.full((2, 2), 1e200, dtype=torch.float64))
    weight.grad = weight.detach() / 8
    assert zeta(weight).item() == pytest.approx(1 / 8, rel=1e-14)


def test_zeta_skips_zero_layers_with_one_warning():
    model = zoo.mlp()
    for parameter in model.parameters():
        parameter.grad = parameter.detach() / 4
    nn.init.zeros_(model[0].weight)
    nn.init.zeros_(model[4].weight)
    with pytest.warns(UserWarning, match="'0.weight', '4.weight'") as caught:
        assert zeta(model).item() == pytest.approx(1 / 4)
    assert len(caught) == 1


def test_zeta_needs_a_gradient():
    with pytest.raises(ValueError, match="after backward"):
        zeta(zoo.mlp())
