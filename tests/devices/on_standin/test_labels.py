"""A label out of range must never reach the device, where it would end the process's use of it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from tests import zoo
from tests.devices.standin import DEVICE, DeviceAssert


def written_into(output, y):
    wanted = torch.zeros_like(output)
    wanted[torch.arange(len(y), device=y.device), y] = 1
    return (output - wanted).square().mean()


LOSSES = {
    "default": None,
    "smoothed": nn.CrossEntropyLoss(label_smoothing=0.1),
    "written": lambda output, y: 2 * F.cross_entropy(output, y),
    "gathered": lambda output, y: -output.log_softmax(1).gather(1, y[:, None]).mean(),
    "indexed": lambda o, y: -o.log_softmax(1)[torch.arange(len(y), device=y.device), y].mean(),
    "written into": written_into,
    "after an ellipsis": lambda output, y: -output.log_softmax(1)[..., y].diagonal().mean(),
    "embedded": lambda o, y: (o - F.embedding(y, torch.eye(3).to(o))).square().mean(),
    "one-hot": lambda output, y: (output - F.one_hot(y, 3)).square().mean(),
}


def mislabelled():
    x, y = zoo.labelled(40, 6)
    y[17] = 7
    return x, y


def test_the_stand_in_is_as_strict_as_a_gpu():
    x, y = (tensor.to(DEVICE) for tensor in mislabelled())
    with pytest.raises(DeviceAssert):
        F.cross_entropy(x[:, :3], y)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.cpu()


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("call", [gf.gradient_gram, gf.self_influence])
def test_in_a_users_loss(call, loss):
    with pytest.raises(ValueError, match="example 17"):
        call(zoo.mlp().to(DEVICE), mislabelled(), loss=LOSSES[loss])


@pytest.mark.parametrize("loss", LOSSES)
def test_in_twin_runs(loss):
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 8}
    with pytest.raises(ValueError, match="example 17"):
        gf.twin_runs(
            zoo.mlp().to(DEVICE), mislabelled(), zoo.labelled(4, 6), loss=LOSSES[loss], **recipe
        )


def test_in_a_models_own_loss():
    def run(net, x, labels):
        return {"logits": (logits := net.a(x)), "loss": F.cross_entropy(logits, labels)}

    x, y = mislabelled()
    with pytest.raises(ValueError, match="out of range in example 17"):
        gf.gradient_gram(zoo.Net(run, a=nn.Linear(6, 3)).to(DEVICE), {"x": x, "labels": y})


def test_a_target_that_is_no_probability():
    model, data = (
        nn.Sequential(nn.Linear(6, 1), nn.Sigmoid()),
        (torch.randn(4, 6), -torch.ones(4, 1)),
    )
    with pytest.raises(RuntimeError, match="input and target should be between 0 and 1"):
        gf.gradient_gram(model.to(DEVICE), data, loss=nn.BCELoss())
