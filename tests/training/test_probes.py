import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gengap_fast import Monitor, kernelized_similarity, zeta
from tests import zoo
from tests.training.runs import (
    Witness,
    all_probes,
    assert_same_bits,
    batch,
    seed_everything,
    train,
    weights_of,
)


@pytest.mark.parametrize(
    ("when", "steps"),
    [(3, [0, 3, 6]), ([5, 1, 99], [1, 5]), (range(2, 4), [2, 3]), (np.array([4]), [4]), ([], [])],
)
def test_probes_see_the_weights_before_their_step(when, steps):
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    probes = {"weight": lambda m: m[0].weight, "zeta again": zeta}
    monitor, weights = Monitor(model, optimizer, every=5, probes=probes, probe_every=when), []
    for step in range(7):
        weights.append(model[0].weight.detach().clone())
        train(model, optimizer, [step])
    assert_same_bits(monitor.probe_history["weight"], [(step, weights[step]) for step in steps])
    zetas = [result.item() for _, result in monitor.probe_history["zeta again"]]
    assert zetas == pytest.approx([optimizer.zetas[step] for step in steps])


def test_probe_runs_them_now_also_after_closing_and_in_inference_mode():
    model, data, logged = zoo.mlp(), batch(0), []
    optimizer = Witness(model.parameters())
    options = {"probes": all_probes(data), "probe_every": [], "every": 9}
    with Monitor(model, optimizer, **options, log=lambda *entry: logged.append(entry)) as monitor:
        train(model, optimizer, 3)
    with torch.inference_mode():
        results = monitor.probe()
    assert_same_bits(monitor.probe_history["s_ker"], [(3, kernelized_similarity(model, data))])
    assert not results["careless"].requires_grad
    classes = {
        f"classes/{name}": getattr(results["classes"], name).item()
        for name in ("sup_beta", "sup_mean_beta", "ratio")
    }
    assert logged[-1] == ({"careless": results["careless"].item(), **classes}, 3)


def replaces_the_weights(model):
    count = sum(parameter.numel() for parameter in model.parameters())
    nn.utils.vector_to_parameters(torch.zeros(count), model.parameters())


def fails_halfway(model):
    model[0].register_forward_hook(lambda module, args, output: 2 * output)
    model.train()(torch.randn(4, 2, 8, 8)).sum().backward()
    raise MemoryError("out of memory")


@pytest.mark.filterwarnings("ignore:The probe")
@pytest.mark.parametrize("probe", [nn.Module.double, replaces_the_weights, fails_halfway])
def test_whatever_a_probe_does_is_undone(probe):
    def run(probes):
        seed_everything()
        model = zoo.cnn()
        model[1].eval()
        model.register_buffer("ids", torch.arange(3).expand(2, 3))
        optimizer = torch.optim.Adam(model.parameters())
        Monitor(model, optimizer, probes=probes, probe_every=1)
        train(model, optimizer, 3, (2, 8, 8))
        return weights_of(model), [module.training for module in model.modules()]

    assert_same_bits(run({"p": probe}), run(None))


def test_a_probe_on_the_training_loader_leaves_its_order_alone():
    def run(monitored):
        seed_everything()
        model = zoo.mlp()
        optimizer = Witness(model.parameters())
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(TensorDataset(*batch(0)), 2, shuffle=True, generator=generator)
        if monitored:
            probes = {"s_ker": lambda m: kernelized_similarity(m, loader)}
            Monitor(model, optimizer, probes=probes, probe_every=3)
        for _ in range(3):
            for x, y in loader:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
        return weights_of(model)

    assert_same_bits(run(True), run(False))


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.host_only("accelerate is told to use the CPU")
def test_probes_run_in_eval_mode_and_full_precision_under_accelerate():
    from accelerate import Accelerator

    model, data = zoo.cnn(), batch(0, (2, 8, 8))
    plain = copy.deepcopy(model).eval()
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    probes = {"s_ker": lambda m: kernelized_similarity(m, data), "output": lambda m: m(data[0])}
    results = Monitor(model, Witness(model.parameters()), probes=probes).probe()
    assert_same_bits(results, {name: probe(plain).detach() for name, probe in probes.items()})
    assert_same_bits(kernelized_similarity(model, data), results["s_ker"])
    assert not torch.equal(model.eval()(data[0]), results["output"])


@pytest.mark.usefixtures("fresh_accelerate")
def test_a_probe_that_reads_accelerates_loader_leaves_accumulation_alone():
    from accelerate import Accelerator

    def run(monitored):
        seed_everything()
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=3), zoo.mlp()
        loader = DataLoader(TensorDataset(*batch(0)), 1)
        model, optimizer, loader = accelerator.prepare(model, Witness(model.parameters()), loader)
        if monitored:
            probes = {"all": lambda m: len(list(loader)), "one": lambda m: next(iter(loader))}
            Monitor(model, optimizer, probes=probes, probe_every=1)
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), y))
                optimizer.step()
        return weights_of(model)

    assert_same_bits(run(True), run(False))


@dataclasses.dataclass(frozen=True)
class Snapshot:
    weight: torch.Tensor


@pytest.mark.parametrize("kind", [Snapshot, types.SimpleNamespace])
def test_a_result_of_the_users_own_class_is_copied(kind):
    model = zoo.mlp()
    optimizer, before = Witness(model.parameters()), weights_of(model)["0.weight"]
    monitor = Monitor(model, optimizer, probes={"p": lambda m: kind(weight=m[0].weight)})
    train(model, optimizer, 2)
    ((_, result),) = monitor.probe_history["p"]
    assert (type(result), result.weight.requires_grad) == (kind, False)
    assert_same_bits(result.weight, before)


def test_a_probe_that_raises_warns_once_and_costs_nothing_else():
    model, outcomes = zoo.mlp(), iter([0, 0, 2, 0])
    optimizer = Witness(model.parameters())
    probes = {"shaky": lambda m: 1 / next(outcomes), "steady": lambda m: 1}
    monitor = Monitor(model, optimizer, probes=probes, probe_every=1)
    with pytest.warns(UserWarning, match="'shaky' failed at step 0 with ZeroDivision") as caught:
        train(model, optimizer, 4)
    assert len(caught) == 1
    assert "1 / next(outcomes)" in str(caught[0].message)
    assert monitor.probe_history["shaky"] == [(2, 0.5)]
    assert len(monitor.probe_history["steady"]) == len(monitor.history["step"]) == 4


def test_ctrl_c_in_a_probe_stops_training_with_the_model_intact():
    def probe(model):
        model[0].weight.data.zero_()
        raise KeyboardInterrupt

    model = zoo.mlp()
    optimizer, before = Witness(model.parameters()), weights_of(model)
    monitor = Monitor(model, optimizer, probes={"p": probe})
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, 1)
    assert_same_bits(weights_of(model), before)
    assert (model.training, len(monitor.history["step"])) == (True, 0)
