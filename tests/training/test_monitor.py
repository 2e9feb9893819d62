import copy
import gc
import io
import math
import tracemalloc
import weakref

import matplotlib.pyplot as plt
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gengap_fast import Monitor, kernels
from gengap_fast.training.watched import Reading
from tests import zoo
from tests.oracles import layer_distance
from tests.training.runs import (
    Witness,
    assert_same_bits,
    assert_zetas,
    float64_norm,
    float64_zeta,
    loss_at,
    matrices,
    train,
)


@pytest.mark.parametrize("reference", [None, "start"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_every_column_matches_float64(device, dtype, reference):
    model = zoo.mlp().to(device, dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    taus, start, rows = [1, 2, 0.5], copy.deepcopy(matrices(model)), []
    monitor = Monitor(model, optimizer, every=2, tau=taus, reference=reference)
    for step in range(5):
        optimizer.zero_grad()
        loss_at(model, step).backward()
        pairs = list(zip(taus, matrices(model), start, strict=True))
        row = {
            "step": step,
            "lr": 0.01,
            "zeta": sum(tau * float64_zeta([w]) for tau, w, _ in pairs),
            "grad_norm": [float64_norm(w.grad) for w in matrices(model)],
            "weight_norm": [float64_norm(w) for w in matrices(model)],
        }
        if reference:
            row["distance"] = sum(tau * layer_distance(w, first) for tau, w, first in pairs)
        rows.append(row)
        optimizer.step()
    expected = {
        name: torch.tensor([row[name] for row in rows[::2]], dtype=torch.float64) for name in row
    }
    expected["step"] = expected["step"].long()
    torch.testing.assert_close(monitor.history, expected, rtol=1e-10, atol=0, check_device=False)
    assert monitor.layer_names == ["0.weight", "2.weight", "4.weight"]


def test_zeta_is_that_of_the_step_really_taken():
    model = zoo.mlp().double()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    monitor = Monitor(model, optimizer)
    before = copy.deepcopy(matrices(model))
    train(model, optimizer, 1)
    moves = zip(before, matrices(model), strict=True)
    assert_zetas(monitor, [sum(float64_norm(v - w) / 0.5 / float64_norm(v) for v, w in moves)])


@pytest.mark.parametrize("reference", [None, "start"])
def test_one_kernel_call_a_record(monkeypatch, reference):
    calls, kernel = [], kernels.layer_moments
    monkeypatch.setattr(kernels, "layer_moments", lambda *a: calls.append(1) or kernel(*a))
    model = zoo.cnn()
    optimizer = torch.optim.Adam(model.parameters())
    with Monitor(model, optimizer, every=3, reference=reference) as monitor:
        train(model, optimizer, 10, (2, 8, 8))
    assert len(calls) == len(monitor.history["step"]) == 4


class HostReads(TorchFunctionMode):
    """Counts the calls that would wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("cpu", "item", "tolist", "__float__", "__bool__")
        return function(*args, **kwargs or {})


def test_records_that_are_not_ready_wait_for_the_history_to_be_read(monkeypatch):
    monkeypatch.setattr(Reading, "is_ready", False)
    model = zoo.mlp()
    optimizer = Witness(model.parameters(), lr=torch.tensor(0.5))
    monitor = Monitor(model, optimizer)
    train(model, optimizer, 1)
    with HostReads() as reads:
        for step in range(1, 4):
            optimizer.param_groups[0]["lr"] /= 2
            train(model, optimizer, [step])
    # The witness reads two norms of each layer at each step.
    assert reads.count == 3 * 2 * 3
    assert_zetas(monitor, optimizer.zetas)
    assert monitor.history["lr"].tolist() == [0.5, 0.25, 0.125, 0.0625]


@pytest.mark.real_device("measures Python's memory, in which the stand-in lives")
def test_only_the_history_grows():
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    monitor = Monitor(model, optimizer, reference="start", log=lambda values, step: None)
    train(model, optimizer, 20)

    def tensors():
        return sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())

    gc.collect()
    count = tensors()
    tracemalloc.start()
    for _ in range(2000):
        optimizer.step()
    gc.collect()
    growth = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    numbers = 4 + 2 * len(monitor.layer_names)
    assert growth < 1.5 * 2000 * 8 * numbers
    assert tensors() <= count


def test_it_watches_what_the_optimizer_holds_unless_layers_chooses():
    model = zoo.mlp()
    optimizer = Witness(model[2:].parameters())
    default, chosen = Monitor(model, optimizer), Monitor(model, optimizer, layers="[02].weight")
    train(model, optimizer, 2)
    assert default.layer_names == ["2.weight", "4.weight"]
    assert_zetas(default, optimizer.zetas)
    assert chosen.history["grad_norm"][:, 0].tolist() == [0, 0]
    assert_same_bits(chosen.history["grad_norm"][:, 1], default.history["grad_norm"][:, 0])


def test_weights_outside_the_model_are_not_left_out_in_silence():
    model = zoo.mlp()
    with pytest.warns(UserWarning, match=r"not in the model.*shapes \(3, 7\)"):
        Monitor(model[:3], Witness(model.parameters()))
    assert Monitor(model[:3], Witness(model.parameters()), layers="*.weight").layer_names


def test_a_layer_that_changes_shape_spoils_only_the_distance():
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    monitor = Monitor(model, optimizer, reference="start")
    train(model, optimizer, 1)
    model[4] = nn.Linear(7, 5)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    with pytest.warns(UserWarning, match=r"changed shape: '4.weight'") as caught:
        train(model, optimizer, 2)
    assert (len(caught), monitor.history["distance"].isnan().tolist()) == (1, [0, 1, 1])
    assert_zetas(monitor, optimizer.zetas)


def test_a_quantized_layer_that_is_not_trained_is_no_obstacle():
    model = zoo.Net(None, base=nn.Linear(2, 2), adapter=nn.Linear(2, 2))
    model.base.weight = nn.Parameter(torch.ones(2, 2, dtype=torch.uint8), requires_grad=False)
    assert Monitor(model, Witness(model.adapter.parameters())).layer_names == ["adapter.weight"]
    assert Monitor(model, Witness(model.parameters())).layer_names == ["adapter.weight"]


def test_a_tied_weight_counts_once():
    model = zoo.AWKWARD["tied embedding and head"][0]()
    optimizer = Witness(model.parameters())
    monitor = Monitor(model, optimizer, reference={"head.weight": -model.head.weight})
    model.head.weight.sum().backward()
    optimizer.step()
    assert_zetas(monitor, optimizer.zetas)
    assert monitor.history["distance"].tolist() == pytest.approx([2])


@pytest.mark.parametrize("form", ["module", "prefixed", "list", "file"])
def test_a_reference_in_any_form_is_copied(tmp_path, form):
    model, other = zoo.mlp(), zoo.mlp()
    torch.save(other.state_dict(), path := tmp_path / "other.pt")
    reference = {
        "module": other,
        "prefixed": nn.ModuleDict({"net": other}).state_dict(),
        "list": matrices(other)[1:],
        "file": path,
    }[form]
    expected = sum(map(layer_distance, matrices(model)[1:], matrices(other)[1:]))
    optimizer = Witness(model[2:].parameters())
    monitor = Monitor(model, optimizer, reference=reference)
    other[2].weight.data.normal_()
    path.write_bytes(b"")
    train(model, optimizer, 1)
    assert monitor.history["distance"].tolist() == pytest.approx([expected], rel=1e-12)


def test_the_distance_of_a_layer_that_only_shrinks_is_accurate():
    model = nn.Linear(50, 50, bias=False)
    start = model.weight.detach().clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=1)
    monitor, expected = Monitor(model, optimizer, reference="start"), []
    model.weight.grad = torch.zeros(50, 50)
    for _ in range(4):
        expected.append(layer_distance(model.weight, start))
        optimizer.step()
    assert monitor.history["distance"].tolist() == pytest.approx(expected, rel=1e-6, abs=1e-12)


def test_start_is_the_weights_at_the_first_step():
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    monitor = Monitor(model, optimizer, reference="start")
    model.load_state_dict(zoo.mlp().state_dict())
    train(model, optimizer, 1)
    assert monitor.history["distance"].tolist() == [0]


def test_a_zero_layer_gets_one_warning_and_shows_in_the_record():
    model = zoo.mlp()
    nn.init.zeros_(model[4].weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer, reference="start")
    with pytest.warns(UserWarning, match=r"distance says nothing.*'4.weight'") as caught:
        train(model, optimizer, 4)
    history = monitor.history
    assert len(caught) == 1
    assert history["weight_norm"][0, 2] == history["zeta"][0] == 0 < history["grad_norm"][0, 2]
    assert history["distance"][:2].tolist() == [0, 1]
    assert (history["zeta"][1:] > 0).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("reference", [None, "start"])
def test_a_gradient_that_is_not_finite_shows_and_training_goes_on(bad, reference):
    model = zoo.mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    monitor = Monitor(model, optimizer, reference=reference)
    train(model, optimizer, 1)
    model[2].weight.grad[0, 0] = bad
    optimizer.step()
    train(model, optimizer, 1)
    assert monitor.history["zeta"].isnan().tolist() == [False, True, True]
    assert monitor.history["grad_norm"][1].isnan().tolist() == [False, True, False]
    assert "not finite" in [line.get_label() for line in monitor.plot().lines]
    plt.close("all")


def test_huge_float64_weights():
    model = nn.Linear(2, 1, bias=False).double()
    model.weight.data.fill_(1e200)
    model.weight.grad = torch.full_like(model.weight, 5e199)
    monitor = Monitor(model, optimizer := torch.optim.SGD(model.parameters()))
    optimizer.step()
    assert_zetas(monitor, [0.5])


def test_saving_and_copying_while_attached():
    model = zoo.mlp()
    optimizer = torch.optim.Adam(model.parameters())
    monitor = Monitor(model, optimizer, probes={"one": lambda model: 1})
    train(model, optimizer, 1)
    torch.save([model, optimizer], file := io.BytesIO())
    assert b"gengap" not in file.getvalue()
    train(*copy.deepcopy((model, optimizer)), 3)
    assert monitor.history["step"].tolist() == [0]


def test_closing_detaches_it_and_keeps_the_history():
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    with Monitor(model, optimizer) as monitor:
        assert monitor.history["grad_norm"].shape == (0, 3)
        train(model, optimizer, 2)
    train(model, optimizer, 2)
    monitor.close()
    monitor.history["zeta"].zero_()
    assert_zetas(monitor, optimizer.zetas[:2])
    assert repr(monitor) == "Monitor(3 layers, 2 steps, 2 records, closed)"
    alive = weakref.ref(monitor)
    del monitor
    gc.collect()
    assert alive() is None


def test_the_plot_shows_zeta_and_the_distance():
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    monitor = Monitor(model, optimizer, every=2, reference="start")
    assert len(monitor.plot().lines[0].get_xdata()) == 0
    train(model, optimizer, 5)
    ax = plt.subplots()[1]
    assert monitor.plot(ax) is ax
    for axes, name in zip(ax.figure.axes, ("zeta", "distance"), strict=True):
        assert axes.lines[0].get_xdata().tolist() == [0, 2, 4]
        assert axes.lines[0].get_ydata().tolist() == monitor.history[name].tolist()
    plt.close("all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": {}}, "must be a torch.nn.Module"),
        ({"optimizer": torch.optim.SGD}, "optimizer must be"),
        ({"optimizer": []}, "empty list"),
        ({"model": zoo.mlp()}, "holds none of the model's parameters"),
        ({"every": 0}, "every must be at least 1"),
        ({"every": 1.5}, "every must be an integer"),
        ({"layers": "fc.*"}, "matches nothing"),
        ({"tau": [1, 2]}, "there are 3 layers"),
        ({"reference": "strat"}, "'strat': there is no such file. Pass .start"),
        ({"reference": zoo.mlp()[:3]}, "the reference lacks '4.weight"),
        ({"probes": [len]}, "must map names"),
        ({"probes": {"s": torch.ones(2)}}, "'s' must .* be a callable"),
        ({"probes": {"zeta": len}}, "Rename the probe 'zeta'"),
        ({"probe_every": 0}, "at least 1"),
        ({"probe_every": [3, -1]}, "at least 0"),
        ({"probe_every": "epoch"}, "must be an integer"),
        ({"log": 3}, "log must be"),
        ({"log": f"{__file__}/log.jsonl"}, "Cannot write the log"),
    ],
)
def test_bad_options_attach_nothing(options, message):
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        Monitor(**{"model": model, "optimizer": optimizer, **options})
    assert not optimizer._optimizer_step_pre_hooks
