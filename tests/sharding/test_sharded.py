"""A model that FSDP2 has sharded over two and three ranks, against the whole model."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gengap_fast as gf
from tests.oracles import assert_close
from tests.sharding.problems import CALLS, MODELS, asked, calls_of
from tests.sharding.ranks import RESUMED
from tests.tracking import runs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sharded")]


def run(folder, size):
    """Not by torchrun, which would end the other ranks itself when one dies."""
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    commands = (
        [sys.executable, "-m", "tests.sharding.ranks", folder, str(k), str(size)]
        for k in range(size)
    )
    ranks = [
        subprocess.Popen(own, cwd=Path(__file__).parents[2], env=environment) for own in commands
    ]
    try:
        assert [rank.wait(400) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()
    return [torch.load(folder / f"rank-{rank}-of-{size}") for rank in range(size)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def saved(folder):
    model, _, train, _ = MODELS["resnet"]()
    gf.fit_curvature(model, train).save(folder / "curvature-1")
    gf.build_index(model, train, folder / "index-1", example_bytes=64)
    two = run(folder, 2)
    shutil.copytree(folder / "resume", folder / "half done")
    return {2: two, 3: run(folder, 3)}


@pytest.mark.parametrize(("name", "call"), [(m, call) for m in MODELS for call in calls_of(m)])
def test_results_are_the_whole_models(saved, name, call):
    model, _, train, test = MODELS[name]()
    expected = calls_of(name)[call](model, train, test)
    for first, *others in saved.values():
        assert_close(first[name][call], expected, 1e-8 if name == "resnet" else 2e-4)
        assert all(torch.equal(other[name][call], first[name][call]) for other in others)


@pytest.mark.parametrize("layout", ["replicas", "columns", "kept whole"])
def test_other_ways_to_shard(saved, layout):
    for found in saved[2]:
        assert_close(found["layouts"][layout], found["llama"]["gram"], 1e-6)


@pytest.mark.parametrize("size", [2, 3])
def test_files_open_on_any_number_of_ranks(saved, folder, size):
    model, _, train, test = MODELS["resnet"]()
    scores = gf.influence_scores(model, train, test)
    answers = asked(gf.load_index(folder / "index-1", model), train, test)
    curvature = gf.load_curvature(folder / f"curvature-{size}", model)
    assert_close(gf.influence_scores(model, train, test, curvature=curvature), scores, 1e-8)
    assert_close(asked(gf.load_index(folder / f"index-{size}", model), train, test), answers, 1e-6)
    shares = [found["files"]["share"] for found in saved[size]]
    assert shares == pytest.approx([1 / size] * size, abs=0.1)
    for found in (found["files"] for found in saved[size]):
        assert_close(found["scores"], scores, 1e-8)
        assert_close(found["built"], answers, 1e-6)
        assert_close(found["loaded"], answers, 1e-8)


@pytest.mark.parametrize("size", [2, 3])
def test_probes_leave_training_its_bits(saved, size):
    model, (x, y) = runs.network().eval(), runs.examples().tensors
    for found in saved[size]:
        assert found["same bits"]
        assert_close(found["probes"]["self"], gf.self_influence(model, (x, y)), 1e-4)
        validation = runs.examples(9).tensors
        loss = torch.nn.functional.cross_entropy(model(validation[0]), validation[1])
        assert found["probes"]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        # FSDP has rounded the step's inputs.
        noise = gf.gradient_noise(model, (x[: 8 * size].bfloat16().float(), y[: 8 * size])).noise
        assert_close(found["probes"]["gradient_noise"], noise, 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((f"pass {number}", "RuntimeError: out of luck") for number in (0, 12, 20)),
        ("alone", "distributed=True"),
        ("whole on one", "sharded or whole"),
        ("real steps", "leave lr= out"),
        ("report", "needs a whole model"),
        ("spread", "save it and load it"),
        ("tensor parallel", "tensor parallelism"),
        ("teacher", "second sharded model"),
        ("fsdp1", "FSDP1"),
        ("writing", "writes to a sharded weight"),
    ],
)
def test_an_error_ends_the_call_on_all_ranks(saved, name, message):
    assert all(re.search(message, found["errors"][name]) for found in saved[2])


@pytest.mark.pretrained
def test_the_example():
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=localhost",
    ]
    command += [
        "--nproc-per-node=2",
        "-m",
        "examples.sharded",
        "--check",
        "--model=distilbert/distilgpt2",
    ]
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    text = subprocess.check_output(command, text=True, timeout=400, **options)
    for name, city in ("Anna Belwick", "Cairo"), ("Tom Marford", "Dublin"):
        assert re.search(rf"{name} grew up in\n.*{name}.*{city}", text)


def test_a_rank_with_no_room_for_its_work_starts_all_again(saved):
    assert all(torch.allclose(found["short"], found["resnet"]["scores"]) for found in saved[2])


def test_a_save_by_one_rank_does_not_hang(saved, folder):
    assert "all must call save" in saved[2][0]["errors"]["saved by one"]
    assert not (folder / "one").exists()
    assert (folder / "by all").read_bytes()


def test_a_call_that_lost_a_rank_resumes_on_three_or_on_one(saved, folder):
    assert "lost touch with another rank" in (folder / "survivor").read_text()
    model, _, train, _ = MODELS["resnet"]()
    half, whole = (len([*(folder / name).glob("tile-*")]) for name in ("half done", "resume"))
    assert 0 < half < whole
    expected = CALLS["scores"](model, train, train)
    alone = gf.influence_scores(model, train, train, resume_dir=folder / "half done", **RESUMED)
    for found in alone, *(own["resumed"] for own in saved[3]):
        assert_close(found, expected, 1e-8)
