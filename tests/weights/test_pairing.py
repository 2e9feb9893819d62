import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gengap_fast import layer_angle_distance, layer_geometry, pairwise_angle_distance
from tests import zoo
from tests.oracles import layer_distance

NAMES = ("0.weight", "4.weight", "8.weight")


def renamed(model, rename):
    return {rename(name): tensor for name, tensor in model.state_dict().items()}


def matrices(model):
    return [p.detach() for p in model.parameters() if p.ndim >= 2]


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = {
    "state dict": lambda m: m.state_dict(),
    "in another order": lambda m: dict(reversed(m.state_dict().items())),
    "named_parameters": lambda m: m.named_parameters(),
    "arrays": lambda m: {k: v.numpy() for k, v in m.state_dict().items()},
    "list": matrices,
    "generator": lambda m: iter(matrices(m)),
    "read-only arrays": lambda m: [read_only(w) for w in matrices(m)],
    "big-endian arrays": lambda m: [w.numpy().astype(">f8") for w in matrices(m)],
    "reversed arrays": lambda m: [w.numpy()[::-1].copy()[::-1] for w in matrices(m)],
    "DataParallel": lambda m: nn.DataParallel(m).cpu(),
    "compiled": lambda m: torch.compile(m, backend="eager"),
    "checkpointed": lambda m: nn.Sequential(*map(checkpoint_wrapper, m)),
    "nested prefixes": lambda m: renamed(m, "module._orig_mod.module.{}".format),
    "mid-name wrappers": lambda m: renamed(m, lambda k: k.replace(".", "._fsdp_wrapped_module.")),
    "mid-name module": lambda m: renamed(m, lambda k: k.replace("4.", "4.module.")),
    "one more prefix": lambda m: {
        **renamed(m, "model.net.{}".format),
        "loss.weight": torch.ones(3),
    },
    "inside another module": lambda m: nn.ModuleDict({"net": m}),
    "averaged": torch.optim.swa_utils.AveragedModel,
    "a loaded checkpoint": lambda m: {"epoch": 3, "state_dict": m.state_dict(), "betas": (0, 1)},
    "extra state": lambda m: {**m.state_dict(), "0._extra_state": {"k": 1}, "version": 2},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_pairs_with_the_plain_model(form):
    a, b = zoo.cnn(), zoo.cnn()
    expected = [layer_distance(v, w) for v, w in zip(matrices(a), matrices(b), strict=True)]
    geometry = layer_geometry(a, FORMS[form](b))
    assert geometry.names == NAMES
    assert geometry.distance.tolist() == pytest.approx(expected, rel=1e-12)
    assert layer_angle_distance(FORMS[form](b), a).item() == pytest.approx(sum(expected), rel=1e-12)


def test_a_submodule_really_named_module():
    def build():
        return zoo.Net(None, module=nn.Linear(2, 2), weight=nn.Parameter(torch.randn(2, 2)))

    a, b = build(), build()
    for other in (b, nn.DataParallel(b).cpu(), renamed(b, "module.{}".format)):
        geometry = layer_geometry(a, other)
        assert geometry.names == ("weight", "module.weight")
        assert geometry.distance[1] == pytest.approx(
            layer_distance(a.module.weight, b.module.weight)
        )
    del a.weight
    assert layer_geometry(a, a.state_dict(), layers="module.w*").names == ("module.weight",)


def test_different_prefixes_on_both_sides_do_not_pair():
    model = zoo.mlp()
    with pytest.raises(ValueError, match="do not match"):
        layer_angle_distance(*(renamed(model, f"{side}.{{}}".format) for side in ("enc", "dec")))


def test_a_tied_weight_counts_once_under_either_name():
    build = zoo.AWKWARD["tied embedding and head"][0]
    a, b = build(), build()
    expected = pytest.approx(layer_distance(a.head.weight, b.head.weight))
    copies = {name: tensor.clone() for name, tensor in b.state_dict().items()}
    partial = [{name: copies[name]} for name in ("embedding.weight", "head.weight")]
    for first in (a, a.state_dict()):
        for second in (b, b.state_dict(), copies, *partial):
            assert layer_angle_distance(first, second).item() == expected
            assert layer_angle_distance(second, first, layers="head.weight").item() == expected


def test_a_model_with_a_tied_head_pairs_with_its_backbone():
    backbone = zoo.Net(None, embedding=nn.Embedding(3, 4), block=nn.Linear(4, 4))
    model = zoo.Net(None, transformer=backbone, head=nn.Linear(4, 3, bias=False))
    model.head.weight = backbone.embedding.weight
    assert layer_geometry(model, backbone).distance.tolist() == [0, 0]


def test_a_gain_with_several_dimensions_is_no_layer():
    model = nn.Sequential(nn.Conv2d(1, 2, 1), nn.LayerNorm([2, 3, 3]))
    assert layer_geometry(model.state_dict(), model).names == ("0.weight",)
    assert layer_geometry(model, model, layers="1.weight").names == ("1.weight",)


def test_a_weight_tied_on_one_side_only_is_two_layers():
    tied = zoo.AWKWARD["tied embedding and head"][0]()
    untied = copy.deepcopy(tied)
    untied.head.weight = nn.Parameter(-tied.head.weight.detach())
    assert layer_geometry(tied, untied).distance.tolist() == pytest.approx([0, 2])


def test_a_buffer_between_state_dicts_adds_nothing_unless_it_changes():
    models = [nn.Linear(3, 3) for _ in range(2)]
    for model in models:
        model.register_buffer("table", torch.arange(6.0).view(2, 3))
    expected = layer_angle_distance(*models)
    assert layer_angle_distance(*(model.state_dict() for model in models)) == expected
    models[0].table.neg_()
    states = [model.state_dict() for model in models]
    assert pairwise_angle_distance([models[0], *states])[1, 2] == expected


def test_buffers_are_no_layers_where_a_module_tells_them_apart():
    a, b = zoo.mlp(), zoo.mlp()
    for model in (a, b):
        model.register_buffer("table", torch.randn(4, 4))
        model.register_buffer("position_ids", torch.arange(4)[None])
        model.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool))
    assert len(layer_geometry(a, b.state_dict()).names) == 3
    assert len(layer_geometry(a, zoo.mlp().state_dict()).names) == 3
    assert "table" in layer_geometry(a.state_dict(), b.state_dict()).names
    assert len(layer_geometry(a.state_dict(), b.state_dict()).names) == 4


def test_layers_replaces_the_default_choice():
    a, b = zoo.mlp().requires_grad_(False), zoo.mlp()
    assert len(layer_geometry(a, b).names) == 3
    assert layer_geometry(a, b, layers="0.*").names == ("0.weight", "0.bias")
    assert layer_geometry(a, b, layers=["4.bias", "[02].w*"]).names == (
        "0.weight",
        "2.weight",
        "4.bias",
    )
    assert layer_geometry(a, b, layers=lambda name, t: len(t) == 7).names == ("2.weight", "2.bias")
    assert layer_geometry(nn.DataParallel(a).cpu(), b, layers="module.0.bias").names == ("0.bias",)
    assert layer_geometry([np.ones(2), np.ones(3)], [np.ones(2)] * 2, layers="0").names == ("0",)


def test_a_pattern_passes_over_counters():
    state = zoo.cnn().state_dict()
    names = ("1.weight", "1.bias", "1.running_mean", "1.running_var")
    assert layer_geometry(state, state, layers="1.*").names == names


def test_the_name_of_pefts_default_adapter_is_dropped():
    weight = torch.randn(2, 2)
    sides = {"q.lora_A.default.weight": weight}, {"q.lora_A.weight": -weight}
    assert layer_angle_distance(*sides).item() == pytest.approx(2)


def test_heads_that_differ_can_be_left_out():
    a, b = zoo.mlp(), zoo.mlp()
    b[4] = nn.Linear(7, 5)
    with pytest.raises(ValueError, match=r"'4.weight'.*\(3, 7\).*\(5, 7\).*layers="):
        layer_angle_distance(a, b)
    with pytest.raises(ValueError, match=r"b lacks '4.weight \(3, 7\)'.*layers="):
        layer_angle_distance(a, b[:3])
    assert len(layer_geometry(a, b[:3], layers="[02].weight").names) == 2


def quantized_module():
    from torch.ao.nn.quantized.dynamic import Linear

    return nn.Sequential(nn.Linear(2, 2), Linear(2, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "layers", "message"),
    [
        (zoo.mlp, ["0.weight", "fc.*"], r"'fc.\*' in layers= matches nothing.*'0.weight'"),
        (zoo.mlp, lambda name, tensor: False, "matches nothing"),
        (zoo.mlp, [], "matches nothing"),
        (zoo.mlp, [0], "glob patterns"),
        (nn.ReLU, None, "no layers"),
        (list, None, "no layers"),
        (lambda: zoo.mlp().to("meta"), None, "'0.weight' is a meta tensor"),
        (lambda: nn.LazyLinear(3), None, "not initialized"),
        (lambda: {"fc.weight": torch.ones(2, 2, dtype=torch.int8)}, None, "'fc.weight'.*quantized"),
        (lambda: {"fc.qweight": torch.ones(2, 2, dtype=torch.int32)}, None, "quantized"),
        (lambda: {"w": torch.ones(2, 2).to(torch.float8_e4m3fn)}, None, "quantized"),
        (quantized_module, None, "'1.weight'.*quantized"),
        (lambda: quantized_module().state_dict(), None, "quantized"),
        (lambda: {"w": torch.ones(2, 2, dtype=torch.cfloat)}, None, "complex"),
        (lambda: torch.arange(3), None, "not floating-point"),
        (lambda: {"fc.weight._data": torch.ones(2, 2, dtype=torch.int8)}, None, "quantized"),
        (lambda: {"up_blocks": torch.ones(2, 2, dtype=torch.uint8)}, None, "quantized"),
        (lambda: {"g": zoo.mlp(), "d": zoo.mlp()}, None, "several keys: 'g', 'd'"),
        (lambda: [*zoo.mlp().named_parameters(), *zoo.mlp().named_parameters()], None, "both"),
        (lambda: [1.0, 2.0], None, "Item 0 of a is a float"),
        (lambda: None, None, "a is a NoneType"),
    ],
)
def test_bad_weights(build, layers, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer_angle_distance(build(), build(), layers=layers)


def test_bare_tensors_all_count():
    model = zoo.mlp()
    with pytest.raises(ValueError, match="b has 6 tensors and a has 3 layers"):
        layer_angle_distance(model, model.parameters())
    assert len(layer_geometry(model.parameters(), model.parameters()).names) == 6
