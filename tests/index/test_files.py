"""An index on disk: killed, damaged, mixed up, and stored by an earlier release."""

import contextlib
import multiprocessing
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import gengap_fast as gf
from gengap_fast.index import folder as files
from gengap_fast.storage.records import Record
from tests import stored, zoo
from tests.gradients import test_adapted_models as adapted
from tests.oracles import assert_close

SHARD = "shard-64-128.safetensors"


def problem():
    torch.manual_seed(0)
    return zoo.mlp(), zoo.labelled(256, 6), zoo.labelled(3, 6)


def built(folder, **options):
    """The scores, and how many examples the build ran."""
    (model, train, test), rows = problem(), []
    model.register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
    index, count = (
        gf.build_index(model, train, folder, **{"example_bytes": 16} | options),
        sum(rows),
    )
    return index.scores(test), count


def _build_until_killed(folder, files):
    """Dies just before the last of so many files takes its place."""
    replace, count = Path.replace, iter(range(1, 1000))

    def dying(source, target):
        if next(count) == files:
            os.truncate(source, 50)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    Path.replace = dying
    built(folder)


@pytest.mark.host_only("it forks")
def test_a_build_that_is_killed_at_any_file_goes_on(tmp_path, set_threads):
    set_threads(1)
    expected, counts = built(tmp_path / "whole")[0], []
    for number in range(1, 10):
        folder = tmp_path / str(number)
        process = multiprocessing.get_context("fork").Process(
            target=_build_until_killed, args=(folder, number)
        )
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        with pytest.raises(ValueError, match="unfinished" if number > 1 else "not an index"):
            gf.load_index(folder, problem()[0])
        scores, count = built(folder)
        counts.append(count)
        assert torch.equal(scores, expected)
        assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "whole"))
    assert counts == sorted(counts, reverse=True)
    assert len(set(counts[-5:])) == 5


def test_the_same_call_opens_a_finished_index_and_another_leaves_it_alone(tmp_path):
    scores, _ = built(tmp_path)
    before = {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}
    assert torch.equal(built(tmp_path, max_memory="1MiB")[0], scores)
    for options in {"example_bytes": 8}, {"seed": 1}, {"damping": 1}, {"params": "0.*"}:
        with pytest.raises(ValueError, match="other settings"):
            built(tmp_path, **options)
    model, train, _ = problem()
    with pytest.raises(ValueError, match="other data"):
        gf.build_index(model, [x.flip(0) for x in train], tmp_path, example_bytes=16)
    assert before == {file: file.stat().st_mtime_ns for file in tmp_path.iterdir()}


def test_a_full_disk_loses_nothing(tmp_path, full_disk):
    with full_disk(20_000), pytest.raises(OSError, match="shard-0-64"):
        built(tmp_path / "full", example_bytes=512)
    assert torch.equal(*(built(tmp_path / name, example_bytes=512)[0] for name in ("full", "new")))


def test_a_late_check_discards_the_shards_before_it(tmp_path):
    model, (x, y) = zoo.with_a_late_fault()
    data = x.repeat_interleave(8, 0), y.repeat_interleave(8, 0)
    index = gf.build_index(model, data, tmp_path, curvature="identity", batch_size=4)
    expected = gf.self_influence(model, data, curvature="identity", batch_size=1)
    assert_close(index.self_influence, expected, 1e-5)


def _flip(file):
    content = bytearray(file.read_bytes())
    content[-1] ^= 1
    file.write_bytes(content)


def _from_another(file):
    built(other := file.parent.with_name("other"), seed=1)
    shutil.copy(other / file.name, file)


@pytest.mark.parametrize("name", [SHARD, files.CURVATURE])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_flip, "is damaged"),
        (lambda file: os.truncate(file, 700), "cut off"),
        (Path.unlink, "is missing"),
        (_from_another, "another index"),
    ],
)
def test_damage_is_refused_and_the_advice_mends_it(damage, message, name, tmp_path):
    scores, _ = built(folder := tmp_path / "index")
    damage(folder / name)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        gf.load_index(folder, problem()[0])
    with (
        pytest.raises(ValueError, match=message)
        if (folder / name).exists()
        else contextlib.nullcontext()
    ):
        built(folder)
    (folder / name).unlink()
    assert torch.equal(built(folder)[0], scores)


def _with_other_tensors(file):
    save_file({"x": torch.ones(1)}, file)


def _follow(advice, folder):
    if "elete that file" in advice:
        (folder / re.search(r"[\w-]+\.safetensors", advice)[0]).unlink()
    elif re.search("elete (the whole folder|this one)", advice):
        shutil.rmtree(folder)
    else:
        assert "all build_index as before" in advice


@pytest.mark.parametrize("name", ["call.safetensors", files.MANIFEST, files.CURVATURE, SHARD])
@pytest.mark.parametrize(
    ("damage", "is_finished"),
    [(lambda file: os.truncate(file, 90), False), (_with_other_tensors, True)],
)
def test_the_first_advice_leads_to_a_whole_index(damage, name, is_finished, tmp_path):
    scores, _ = built(folder := tmp_path / "index")
    if not is_finished and name != files.MANIFEST:
        (folder / files.MANIFEST).unlink()
    damage(folder / name)
    with pytest.raises(ValueError, match=name) as caught:
        built(folder)
    if not is_finished and name == "call.safetensors":
        with pytest.raises(ValueError, match=re.escape(str(caught.value))):
            gf.load_index(folder, problem()[0])
    _follow(str(caught.value), folder)
    assert torch.equal(built(folder)[0], scores)


def test_the_advice_for_a_lost_call_file_works(tmp_path):
    scores, _ = built(folder := tmp_path / "index")
    (folder / "call.safetensors").unlink()
    assert_close(gf.load_index(folder, problem()[0]).scores(problem()[2]), scores, 1e-6)
    with pytest.raises(ValueError, match="without its call") as caught:
        built(folder)
    _follow(str(caught.value), folder)
    assert torch.equal(built(folder)[0], scores)


def test_a_build_does_not_go_on_with_a_foreign_curvature(tmp_path):
    built(folder := tmp_path / "index")
    _from_another(folder / files.CURVATURE)
    for name in files.MANIFEST, SHARD:
        (folder / name).unlink()
    with pytest.raises(ValueError, match=r"curvature\.safetensors belongs to another index"):
        built(folder)


def test_a_folder_may_move(tmp_path):
    model, train, test = problem()
    scores = (index := gf.build_index(model, train, tmp_path / "old")).scores(test)
    (tmp_path / "old").rename(tmp_path / "new")
    with pytest.raises(ValueError, match="no longer at"):
        index.scores(test)
    assert_close(gf.load_index(tmp_path / "new", model).scores(test), scores, 1e-3)


def test_the_same_weights_with_another_function_are_refused(tmp_path):
    model, train, test = problem()
    index = gf.build_index(model, train, tmp_path / "mlp")
    with pytest.raises(ValueError, match="other outputs"):
        index.scores(test, forward=lambda model, x: -model(x))
    model[1] = torch.nn.ReLU()
    with pytest.raises(ValueError, match="other outputs"):
        index.scores(test)

    model = adapted.with_lora(adapted.causal_model())
    index = gf.build_index(model, adapted.DATA, tmp_path / "lora")
    assert index.top(adapted.DATA, 1, normalize=True).indices.flatten().tolist() == [0, 1, 2, 3, 4]
    layer = next(module for module in model.modules() if hasattr(module, "lora_A"))
    layer.scaling["default"] *= 4
    with pytest.raises(ValueError, match="other outputs"):
        index.scores(adapted.DATA)


def test_damage_after_loading_is_refused_too(tmp_path):
    model, train, test = problem()
    index = gf.build_index(model, train, tmp_path)
    _flip(tmp_path / SHARD)
    with pytest.raises(ValueError, match="is damaged"):
        index.scores(test)


def test_other_weights_are_refused(tmp_path):
    model, train, test = problem()
    index = gf.build_index(model, train, tmp_path)
    model[2].bias.data += 1e-3
    with pytest.raises(ValueError, match=r"built on other weights.*2\.bias"):
        gf.load_index(tmp_path, model)
    with pytest.raises(ValueError, match=r"have changed.*2\.bias"):
        index.scores(test)


def test_a_folder_that_is_no_index(tmp_path):
    model, train, test = problem()
    gf.influence_scores(model, train, test, resume_dir=tmp_path / "resume")
    (tmp_path / "notes").mkdir()
    (notes := tmp_path / "notes" / "notes.txt").write_text("mine")
    for path in tmp_path / "resume", notes.parent, notes:
        with pytest.raises(ValueError, match="not an index"):
            gf.load_index(path, model)
        with pytest.raises(ValueError, match=r"other files|is a file"):
            gf.build_index(model, train, path)
    assert os.listdir(notes.parent) == ["notes.txt"]
    with pytest.raises(FileNotFoundError, match="no index"):
        gf.load_index(tmp_path / "none", model)


def test_a_newer_version_is_refused(tmp_path):
    built(tmp_path)
    files.FORMAT._replace(version=3).write(tmp_path / files.MANIFEST, Record({}, {}))
    with pytest.raises(ValueError, match="Upgrade gengap_fast"):
        gf.load_index(tmp_path, problem()[0])


@pytest.mark.parametrize(("version", "kind"), [(1, "identity"), (1, "ekfac"), (2, "ekfac")])
def test_a_stored_index_opens_and_answers_as_it_did(version, kind, tmp_path):
    (model, train, test), folder = stored.problem(), stored.FOLDER / f"index-{version}-{kind}"
    expected = load_file(stored.FOLDER / "index-results-1.safetensors")[kind]
    index = gf.load_index(folder, model)
    assert_close(index.scores(test), expected, 1e-6)
    assert_close(index.scores(test), gf.influence_scores(model, train, test, curvature=kind), 0.2)
    exact = gf.top_influences(model, train, test, 2, curvature=kind)
    assert_close(index.top(test, 2, train=train).scores, exact.scores, 1e-9)
    shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("[sm]*"))
    resumed = gf.build_index(model, train, tmp_path / "copy", example_bytes=64, curvature=kind)
    assert_close(resumed.scores(test), expected, 1e-6)
