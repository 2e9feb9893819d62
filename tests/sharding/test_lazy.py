"""Lazy weights, which a sharded model runs on, give what plain ones do in any kind of layer."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gengap_fast as gf
from gengap_fast.common.lazy import Lazy, Source
from gengap_fast.gradients.model.graph import measured_gradients
from gengap_fast.storage.records import Format, Record
from tests import zoo
from tests.oracles import assert_close


def lazy(tensor):
    return Lazy(Source(tensor.shape, tensor.dtype, tensor.device, tensor.detach().clone))


@pytest.mark.parametrize("name", zoo.AWKWARD)
@pytest.mark.filterwarnings("ignore")
def test_awkward_models(name):
    build, shape, _ = zoo.AWKWARD[name]
    model, sides = build(), (zoo.labelled(7, *shape), zoo.labelled(3, *shape))
    expected = gf.influence_scores(model, *sides, damping=0.1)
    slow = gf.fallback_parameters(model, sides[0])
    twins = {p: nn.Parameter(lazy(p), p.requires_grad) for p in model.parameters()}
    for module in model.modules():
        for key, parameter in list(module._parameters.items()):
            module._parameters[key] = twins.get(parameter)
    assert_close(gf.influence_scores(model, *sides, damping=0.1), expected, 2e-4)
    assert gf.fallback_parameters(model, sides[0]).keys() == slow.keys()


def test_the_checkpoint_that_composes_with_fsdp():
    from torch.distributed._composable import checkpoint

    model, data = zoo.mlp(), zoo.labelled(5, 6)
    expected = gf.gradient_gram(model, data)
    checkpoint(layer := next(model.children()))
    assert torch.equal(gf.gradient_gram(model, data), expected)
    assert layer._forward_hooks


def test_a_kernel_gets_no_pointer_to_a_lazy_weight():
    with pytest.raises(ValueError, match="kernel of its own"):
        lazy(torch.ones(3)).data_ptr()


def test_under_inference_mode():
    weight = lazy(plain := torch.randn(3, 2))
    with torch.inference_mode():
        for own in weight, lazy(plain):
            torch.testing.assert_close(own.t().contiguous().double(), plain.T.double())


def test_a_file_that_is_written_and_read_a_tensor_at_a_time(tmp_path):
    tensors = {"b": torch.randn(3), "a": torch.randn(2, 5).double(), "c": torch.zeros(0, 2)}
    kind, fields = Format("trial", 1, ""), {"name": "é"}
    kind.write(tmp_path / "plain", Record(fields, tensors))
    kind.write(tmp_path / "lazy", kind.read(tmp_path / "plain", lazily=True))
    assert kind.mapped(tmp_path / "lazy").header == kind.mapped(tmp_path / "plain").header
    torch.testing.assert_close(load_file(tmp_path / "lazy"), tensors, rtol=0, atol=0)
    record = kind.read(tmp_path / "lazy", lazily=True)
    kind.write(tmp_path / "lazy", Record({}, tensors))
    with pytest.raises(ValueError, match="was replaced"):
        record.tensors["a"].sum()


@pytest.mark.parametrize("size", [(1 << 18) - 1, 1 << 18])
def test_gradients_that_are_measured_together_and_as_they_come(size):
    weights = {name: torch.randn(size, requires_grad=True) for name in ("twice", "unused")}
    scalar = weights["twice"].square().sum() + weights["twice"].sum()
    found = measured_gradients(scalar, weights, lambda _, gradient: gradient.clone())
    torch.testing.assert_close(found, {"twice": 2 * weights["twice"].detach() + 1})
    assert not weights["twice"]._backward_hooks
