"""Two local processes on gloo, against one process that takes the whole batch."""

import json

import pytest
import torch

from gengap_fast import Monitor, layer_angle_distance
from tests.training import ranks
from tests.training.runs import Witness, assert_same_bits, assert_zetas, run_on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torch.save(ranks.build(1).state_dict(), folder / "other.pt")
    return folder


@pytest.fixture(scope="module")
def results(folder):
    return run_on_two_ranks("tests.training.ranks", folder)


@pytest.fixture(scope="module")
def alone(folder):
    model = ranks.build()
    optimizer = Witness(model.parameters())
    probes = {"output": ranks.output_probe, "backward": ranks.backward_probe}
    monitor = Monitor(model, optimizer, reference="start", probes=probes, probe_every=2)
    other = Monitor(model, optimizer, reference=folder / "other.pt")
    ranks.train(model, optimizer, range(ranks.STEPS))
    assert_zetas(monitor, optimizer.zetas)
    distance = layer_angle_distance(model, ranks.build(1))
    return {
        "history": monitor.history,
        "probes": monitor.probe_history,
        "from the file": other.history["distance"],
        "distances": [distance, distance, 0 * distance],
    }


@pytest.mark.parametrize("scheme", ranks.SCHEMES)
def test_every_rank_matches_one_process(results, alone, scheme):
    for result in results:
        mine = {key: result[scheme][key] for key in alone}
        torch.testing.assert_close(mine, alone, rtol=1e-5, atol=0)
        assert_same_bits(result[scheme]["zetas"], mine["history"]["zeta"][::2].tolist())
    assert_same_bits(*(result[scheme]["history"] for result in results))


@pytest.mark.parametrize("scheme", ranks.SCHEMES)
def test_training_is_bit_identical_with_probes(results, scheme):
    for result in results:
        assert_same_bits(result[scheme]["weights"], result[scheme]["plain weights"])


@pytest.mark.parametrize("scheme", ranks.SCHEMES)
def test_one_rank_writes_the_log(results, folder, scheme):
    lines = (folder / f"{scheme}.jsonl").read_text().splitlines()
    zetas = results[0][scheme]["history"]["zeta"].tolist()
    assert [json.loads(line)["zeta"] for line in lines] == zetas


def test_only_the_sums_travel(results):
    layers = 4
    assert results[1]["traffic"] == [("allreduce_.default", 2 * layers * 3)]


def test_each_rank_resumes_from_its_own_shards(results):
    for result in results:
        assert_same_bits(result["resumed"]["history"], result["fsdp2"]["history"])
        assert "each rank must save and load its own" in result["resumed"]["refusal"]


def test_a_file_of_one_ranks_shards_is_refused(results):
    assert "one rank's shards" in results[0]["resumed"]["from shards"]


def test_gathered_copies_and_partial_gradients_are_not_misread(results):
    assert [result["unusual"] for result in results] == [[0, 3]] * 2


def test_fsdp1_is_refused_by_name(results):
    assert ["sharded by FSDP1" in refusal for refusal in results[0]["fsdp1"]] == [True] * 4
