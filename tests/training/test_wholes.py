"""The monitor's distance, where the layers that it watches are parts of weights."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch.nn.utils import prune

from gengap_fast import Monitor
from tests import stored
from tests.oracles import layer_distance
from tests.training.runs import assert_same_bits, float64_zeta, matrices
from tests.training.test_state import through_a_file

KINDS = ["plain", "normed", "lora"]


def trained_weights(model, kind):
    if kind == "lora":
        return [copy.deepcopy(model).merge_and_unload()[0].weight]
    return [model[layer].weight.detach().clone() for layer in (0, 3)]


def true_distances(kind, steps):
    model, _, train = stored.monitored_run(kind)
    start, distances = trained_weights(model, kind), []
    for _ in range(steps):
        distances.append(sum(map(layer_distance, trained_weights(model, kind), start)))
        train(1)
    return distances


def reference_for(model, reference):
    return copy.deepcopy(model) if reference == "given" else reference


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reference", ["start", "given"])
def test_the_distance_is_of_whole_weights_and_zeta_of_their_parts(kind, reference):
    model, optimizer, train = stored.monitored_run(kind)
    monitor = Monitor(model, optimizer, reference=reference_for(model, reference), tau=2)
    train(3)
    optimizer.param_groups[0]["lr"] = 0
    train(1)
    expected = [2 * distance for distance in true_distances(kind, 4)]
    assert monitor.history["distance"].tolist() == pytest.approx(expected, abs=1e-12)
    parts = [weight for weight in matrices(model) if weight.requires_grad]
    assert len(monitor.layer_names) == len(parts)
    assert monitor.history["zeta"][-1].item() == pytest.approx(2 * float64_zeta(parts))


def test_the_state_holds_no_frozen_base():
    model, optimizer, train = stored.monitored_run("lora")
    monitor = Monitor(model, optimizer, reference="start")
    train(1)
    kept = [
        part
        for part in monitor.state_dict()["records"][0]["reference"]["weights"]
        if part is not None
    ]
    assert [part.shape for part in kept] == [(2, 3), (4, 2)]


def test_the_parts_of_a_weight_must_agree_on_tau_unless_they_are_chosen_alone():
    model, optimizer, train = stored.monitored_run("lora")
    with pytest.raises(ValueError, match="tau"):
        Monitor(model, optimizer, reference="start", tau=[1, 2])
    monitor = Monitor(model, optimizer, reference="start", tau=[1, 2], layers="*lora_*")
    factors = [p for p in model.parameters() if p.requires_grad]
    start = copy.deepcopy(factors)
    train(1)
    a, b = map(layer_distance, factors, start)
    train(1)
    assert monitor.history["distance"][1].item() == pytest.approx(a + 2 * b)


def test_pruning_in_mid_run_counts():
    model, optimizer, train = stored.monitored_run("plain")
    monitor, start = Monitor(model, optimizer, reference="start"), trained_weights(model, "plain")
    train(1)
    for _ in range(2):
        prune.l1_unstructured(model[0], "weight", 0.3)
        expected = sum(map(layer_distance, trained_weights(model, "plain"), start))
        train(1)
        assert monitor.history["distance"][-1].item() == pytest.approx(expected)


def test_a_run_that_began_to_prune_resumes():
    model, optimizer, train = stored.monitored_run("plain")
    unbroken = Monitor(model, optimizer, reference="start")
    train(1)
    prune.l1_unstructured(model[0], "weight", 0.3)
    train(1)
    resumed = Monitor(model, optimizer, reference="start")
    resumed.load_state_dict(through_a_file(unbroken.state_dict()))
    train(2)
    torch.testing.assert_close(resumed.history["distance"], unbroken.history["distance"])


@pytest.mark.filterwarnings("ignore:The optimizer has gained")
@pytest.mark.parametrize("reference", ["start", "given"])
def test_a_base_that_is_unfrozen_or_merged_into_does_not_take_the_reference_along(reference):
    for change in ("unfreeze", "merge"):
        model, optimizer, train = stored.monitored_run("lora")
        monitor = Monitor(model, optimizer, reference=reference_for(model, reference))
        (start,), layer = trained_weights(model, "lora"), model.base_model.model[0]
        train(2)
        if change == "unfreeze":
            optimizer.add_param_group({"params": [layer.base_layer.weight.requires_grad_()]})
        else:
            layer.base_layer.weight.data += layer.get_delta_weight("default")
            layer.lora_B.default.weight.data.mul_(0.01)
        is_lost = (change, reference) == ("merge", "start")
        with pytest.warns(UserWarning, match="as reference") if is_lost else nullcontext():
            train(2)
        expected = torch.nan if is_lost else layer_distance(*trained_weights(model, "lora"), start)
        train(1)
        assert monitor.history["distance"][-1].item() == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("reference", ["start", "given"])
@pytest.mark.parametrize("version", [1, 2])
def test_stored_states_go_on(kind, reference, version, recwarn):
    states = torch.load(stored.FOLDER / f"monitor-{version}.pt", weights_only=True)
    state, (model, optimizer, train) = states[f"{kind} {reference}"], stored.monitored_run(kind)
    options = {"reference": reference_for(model, reference), "probes": {"p": lambda model: 0}}
    train(3)
    (monitor := Monitor(model, optimizer, **options)).load_state_dict(state)
    warned = [warning for warning in recwarn if "LoRA's factors" in str(warning.message)]
    assert len(warned) == (version == 1 and kind != "plain")
    assert_same_bits(monitor.history, (state if version == 1 else state["records"][0])["history"])
    assert monitor.probe_history["p"] == [(0, 1.5), (2, 1.5)]
    monitor.load_state_dict(through_a_file(monitor.state_dict()))
    train(2)
    assert monitor.history["distance"][3:].tolist() == pytest.approx(true_distances(kind, 5)[3:])
