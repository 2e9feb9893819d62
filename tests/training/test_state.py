import collections
import io

import numpy as np
import pytest
import torch

from gengap_fast import ClassSensitivity, Monitor, layer_geometry
from tests import zoo
from tests.training.runs import Witness, all_probes, assert_same_bits, batch, train, weights_of


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def monitored(**options):
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    return model, optimizer, Monitor(model, optimizer, **options)


@pytest.mark.parametrize("reference", [None, "start", zoo.mlp()], ids=["none", "start", "given"])
@pytest.mark.parametrize("stop", [0, 3])
def test_a_resumed_run_equals_an_unbroken_one(reference, stop):
    probes = all_probes(batch(0))
    del probes["careless"]
    options = {"every": 2, "reference": reference, "probes": probes, "probe_every": 4}
    model, optimizer, unbroken = monitored(**options)
    train(model, optimizer, stop)
    state, weights = unbroken.state_dict(), weights_of(model)
    train(model, optimizer, range(stop, 7))

    model, optimizer, resumed = monitored(**options)
    resumed.load_state_dict(through_a_file(state))
    model.load_state_dict(weights)
    train(model, optimizer, range(stop, 7))
    assert_same_bits(resumed.history, unbroken.history)
    assert_same_bits(resumed.probe_history["s_ker"], unbroken.probe_history["s_ker"])
    mine, theirs = (monitor.probe_history["classes"] for monitor in (resumed, unbroken))
    assert [(s, type(r), r.to_dict()) for s, r in mine] == [
        (s, ClassSensitivity, r.to_dict()) for s, r in theirs
    ]


@pytest.mark.host_only("results come back on the CPU")
def test_results_of_every_plain_kind_come_back_as_they_were():
    result = {
        "numbers": [1, 2.5, True, None, 1j, np.float64(3), np.int32(4)],
        (0, "key"): ("list", ["tuple"], {}),
        "arrays": [np.arange(6).reshape(2, 3)[:, ::-1], np.array(1.5), torch.eye(2).bfloat16()],
        "geometry": layer_geometry(zoo.mlp(), zoo.mlp()),
    }
    *_, monitor = monitored(probes={"all": lambda model: result})
    monitor.probe()
    *_, other = monitored()
    other.load_state_dict(through_a_file(monitor.state_dict()))
    assert repr(other.probe_history) == repr({"all": [(0, result)]})


def test_other_results_never_make_a_checkpoint_unloadable():
    point = collections.namedtuple("Point", "x y")(1, 2)
    *_, monitor = monitored(probes={"odd": lambda model: [point, len, np.array(["a"])]})
    monitor.probe()
    with pytest.warns(UserWarning, match="for the probe 'odd'") as caught:
        monitor.load_state_dict(through_a_file(monitor.state_dict()))
    assert monitor.probe_history["odd"] == [(0, [{"x": 1, "y": 2}, repr(len), ["a"]])]
    assert len(caught) == 2


def test_version_1_of_the_state_opens():
    """Written out by hand, so that no change to the code can move it."""
    one = torch.ones(1, dtype=torch.float64)
    history = {"step": torch.tensor([0]), "zeta": one, "lr": one / 10, "distance": 0 * one}
    history |= {"grad_norm": 2 * one[None], "weight_norm": 2 * one[None]}
    result = ["dict", [["tuple", ["k", ["list", [["scalar", torch.tensor(3)], 0.5]]]]]]
    state = {
        "format": "gengap_fast.Monitor",
        "version": 1,
        "step": 1,
        "layer_names": ["weight"],
        "tau": [1.0],
        "history": history,
        "probe_history": {"p": [[0, result]]},
        "reference": {"weights": [torch.tensor([[2.0, 0.0]])], "rank": None},
    }
    model = torch.nn.Linear(2, 1)
    model.weight.data, model.weight.grad = torch.tensor([[0.0, 4.0]]), torch.tensor([[1.0, 0.0]])
    monitor = Monitor(model, optimizer := Witness(model.parameters()), reference="start")
    monitor.load_state_dict(state)
    assert_same_bits(monitor.history, history)
    optimizer.step()
    assert monitor.history["step"].tolist() == [0, 1]
    assert monitor.history["distance"].tolist() == pytest.approx([0, 2**0.5])
    assert monitor.probe_history == {"p": [(0, {"k": [3, 0.5]})]}


@pytest.mark.parametrize(
    ("saved_with", "loaded_with", "change", "message"),
    [
        ({}, {"layers": "0.*"}, {}, r"state: '2.weight', '4.weight'.*monitor: '0.bias'"),
        ({}, {"tau": 2}, {}, "another tau"),
        ({}, {"reference": "start"}, {}, "with no reference"),
        ({"reference": "start"}, {}, {}, "with a reference"),
        ({"reference": "start"}, {"reference": zoo.mlp()}, {}, 'reference is "start"'),
        ({"reference": zoo.mlp()}, {"reference": zoo.mlp()}, {}, "other reference weights"),
        ({}, {}, {"version": 4}, "version 4.*Upgrade"),
        ({}, {}, {"format": None}, "no monitor's state"),
        ({}, {}, {"records": ({},)}, "damaged"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(saved_with, loaded_with, change, message):
    model, optimizer, saved = monitored(**saved_with)
    train(model, optimizer, 3)
    model, optimizer, monitor = monitored(**loaded_with)
    train(model, optimizer, 1)
    with pytest.raises(ValueError, match=message):
        monitor.load_state_dict(saved.state_dict() | change)
    train(model, optimizer, 1)
    assert monitor.history["step"].tolist() == [0, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("reference", [None, "start"])
def test_a_distributed_checkpoint_loads_into_a_new_monitor(tmp_path, reference):
    import torch.distributed.checkpoint as checkpoint

    options = {
        "reference": reference,
        "probes": {"sum": lambda m: m[0].weight.sum()},
        "probe_every": 2,
    }
    model, optimizer, unbroken = monitored(**options)
    train(model, optimizer, 3)
    checkpoint.save({"monitor": unbroken}, checkpoint_id=tmp_path)
    weights = weights_of(model)
    train(model, optimizer, range(3, 6))
    model, optimizer, resumed = monitored(**options)
    checkpoint.load({"monitor": resumed}, checkpoint_id=tmp_path)
    model.load_state_dict(weights)
    train(model, optimizer, range(3, 6))
    assert_same_bits(resumed.history, unbroken.history)
    assert_same_bits(resumed.probe_history, unbroken.probe_history)
