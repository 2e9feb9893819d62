"""Weights that torch keeps in parts, against the weight that the module itself computes."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from gengap_fast import layer_angle_distance, layer_geometry
from tests.oracles import layer_distance

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated")


class Softplus(nn.Module):
    def forward(self, weight):
        return nn.functional.softplus(weight)


def twice_pruned(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    prune.ln_structured(layer, "weight", 1, 2, 0)


def pruned_and_normed(layer):
    prune.l1_unstructured(nn.utils.weight_norm(layer), "weight_v", 0.3)
    # Its hook has to run before that of the norm.
    layer._forward_pre_hooks.move_to_end(next(iter(layer._forward_pre_hooks)))


BY_NAMES = {
    "weight norm": parametrizations.weight_norm,
    "weight norm on axis 1": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "weight norm on no axis": lambda layer: parametrizations.weight_norm(layer, dim=None),
    "old weight norm": nn.utils.weight_norm,
    "old weight norm on axis 2": lambda layer: nn.utils.weight_norm(layer, dim=2),
    "spectral norm": parametrizations.spectral_norm,
    "old spectral norm": nn.utils.spectral_norm,
    "pruned": twice_pruned,
    "pruned and normed": pruned_and_normed,
}
BY_MODULE = {
    "orthogonal": parametrizations.orthogonal,
    "own": lambda layer: parametrize.register_parametrization(layer, "weight", Softplus()),
}


def built(change):
    """The model, and a plain one with the weights that it uses."""
    model = nn.Sequential(nn.Conv1d(3, 4, 5), nn.Flatten(), nn.Linear(4, 2)).double()
    plain = copy.deepcopy(model)
    change(model[0])
    model(x := torch.ones(1, 3, 5).double())
    for parameter in model[0].parameters():
        parameter.data *= 1 + 0.2 * torch.randn_like(parameter)
    # Hooks have not run since, so the attribute is stale until the pass below.
    return model.eval(), plain, x


def used(model, plain, x):
    model(x)
    plain[0].weight.data = model[0].weight.detach().clone()
    return plain


@pytest.mark.parametrize("kind", BY_NAMES | BY_MODULE)
def test_the_weight_is_the_one_that_the_module_uses(tmp_path, kind):
    (a, *rest_a), (b, *rest_b) = (built((BY_NAMES | BY_MODULE)[kind]) for _ in range(2))
    before = copy.deepcopy(a.state_dict())
    safetensors.torch.save_file({k: v.contiguous() for k, v in before.items()}, tmp_path / "a")
    found = [layer_geometry(side, b) for side in (a, before, tmp_path / "a")]
    if kind in BY_NAMES:
        found.append(layer_geometry(tmp_path / "a", b.state_dict()))
    else:
        with pytest.raises(TypeError, match="formula a state dict does not hold"):
            layer_geometry(before, b.state_dict())
    torch.testing.assert_close(a.state_dict(), before, rtol=0, atol=0)
    plain_a, plain_b = used(a, *rest_a), used(b, *rest_b)
    expected = [layer_distance(plain_a[k].weight, plain_b[k].weight) for k in (0, 2)]
    for geometry in found:
        assert geometry.names == ("0.weight", "2.weight")
        assert geometry.distance.tolist() == pytest.approx(expected, rel=1e-9)
        assert geometry.norm_a[0].item() == pytest.approx(plain_a[0].weight.norm().item())
    assert layer_angle_distance(a, plain_a) < 1e-12


def test_old_and_new_names_of_weight_norm_pair():
    old, *rest = built(nn.utils.weight_norm)
    new = used(old, *rest)
    parametrizations.weight_norm(new[0])
    assert layer_angle_distance(old.state_dict(), new.state_dict()) < 1e-12


def test_some_of_the_parts_count_as_stored():
    (a, *_), (b, *_) = (built(nn.utils.weight_norm) for _ in range(2))
    direction = layer_geometry(a, b, layers="*_v")
    assert direction.names == ("0.weight_v",)
    assert direction.distance.item() == pytest.approx(layer_distance(a[0].weight_v, b[0].weight_v))
    for layers in ("0.weight", "0.weight_*", ["*_g", "*_v"]):
        assert layer_angle_distance(a, b, layers=layers) == layer_geometry(a, b).distance[0]


def test_a_gate_and_a_value_are_not_weight_norm():
    model = nn.ParameterDict({"w_g": torch.randn(4, 1), "w_v": torch.randn(4, 3)})
    for side in (model, model.state_dict()):
        assert layer_geometry(side, model.state_dict()).names == ("w_g", "w_v")


def test_a_mask_is_never_taken_from_the_other_side():
    (a, *_), (b, *_) = (built(twice_pruned) for _ in range(2))
    with pytest.raises(TypeError, match=r"lacks '0\.weight_mask'"):
        layer_angle_distance(a, dict(b.named_parameters()))
