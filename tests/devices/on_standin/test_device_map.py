"""A model that accelerate's hooks spread over the CPU and the stand-in, against the whole model."""

import pytest
import torch

import gengap_fast as gf
from gengap_fast.common.lazy import at_home
from gengap_fast.curvature.fitted import record_of
from tests import zoo
from tests.devices.standin import DEVICE
from tests.oracles import assert_close
from tests.sharding.problems import MODELS, asked, calls_of

MOVED = {
    "resnet": ("2",),
    "llama": ("model.layers.1",),
    "lora": ("base_model.model.model.layers.0",),
}


@pytest.fixture(autouse=True)
def _with_no_allocator_to_empty(monkeypatch):
    monkeypatch.setattr("accelerate.utils.modeling.clear_device_cache", lambda: None)


def mapped(name, main="cpu", other=DEVICE):
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model, _, train, test = MODELS[name]()
    add_hook_to_module(model.to(main), AlignDevicesHook(io_same_device=True))
    for moved in MOVED[name]:
        hook = AlignDevicesHook(other, io_same_device=True, place_submodules=True)
        add_hook_to_module(model.get_submodule(moved), hook)
    assert len({parameter.device for parameter in model.parameters()}) == 2
    return model, train, test


@pytest.mark.parametrize("devices", [("cpu", DEVICE), (DEVICE, "cpu")], ids=["cpu", "standin"])
@pytest.mark.parametrize(("name", "call"), [(m, call) for m in MODELS for call in calls_of(m)])
def test_results_are_the_whole_models(name, call, devices):
    model, _, train, test = MODELS[name]()
    found = calls_of(name)[call](*mapped(name, *devices))
    assert found.device == torch.device(devices[0])
    expected = calls_of(name)[call](model, train, test)
    assert_close(found.cpu(), expected, 1e-8 if name == "resnet" else 2e-4)


@pytest.mark.parametrize("name", zoo.AWKWARD)
@pytest.mark.filterwarnings("ignore")
def test_any_layer_and_the_output_on_the_second_device(name):
    def run(net, x):
        return net.rest((x * net.gain).to(next(net.rest.parameters()).device))

    build, shape, _ = zoo.AWKWARD[name]
    model = zoo.Net(run, gain=torch.nn.Parameter(torch.ones(1)), rest=build())
    sides = zoo.labelled(7, *shape), zoo.labelled(3, *shape)
    expected = gf.influence_scores(model, *sides, damping=0.1)
    model.rest.to(DEVICE)
    assert_close(gf.influence_scores(model, *sides, damping=0.1), expected, 2e-4)


def test_factors_stay_with_their_layer_and_files_are_the_same(tmp_path):
    (model, train, test), whole = mapped("resnet"), MODELS["resnet"]()[0]
    curvature, scores = gf.fit_curvature(model, train), gf.influence_scores(whole, train, test)
    for key, tensor in record_of(curvature).tensors.items():
        assert at_home(tensor).device == model.get_parameter(key.partition("/")[2]).device
    curvature.save(tmp_path / "file")
    for own in model, whole:
        for given in curvature, gf.load_curvature(tmp_path / "file", own):
            assert_close(gf.influence_scores(own, train, test, curvature=given), scores, 1e-8)
    indexes = (gf.build_index(m, train, tmp_path / k) for m, k in ((model, "a"), (whole, "b")))
    assert_close(*(asked(index, train, test) for index in indexes), 1e-6)


def test_offloaded_weights_are_refused(tmp_path):
    from accelerate import dispatch_model

    model, _, train, _ = MODELS["resnet"]()
    places = {name: "disk" if name == "2" else "cpu" for name, _ in model.named_children()}
    with pytest.raises(ValueError, match="offloaded it to the disk"):
        gf.gradient_gram(dispatch_model(model, places, offload_dir=tmp_path), train)
