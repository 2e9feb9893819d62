import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

import gengap_fast as gf
from gengap_fast.gradients.engine import resume
from gengap_fast.storage.records import Record
from tests import stored
from tests.oracles import assert_close

# So little that there are several tiles.
LIMIT = 12_000


def _fitted(model, train, test, **options):
    return gf.influence_scores(
        model, train, test, curvature=gf.fit_curvature(model, train, **options)
    )


def _iterative(function):
    def call(model, train, test, **options):
        curvature = gf.fit_curvature(model, train, kind="ggn", solver="iterative")
        return function(model, train, test, curvature=curvature, damping=5, **options)

    return call


def _kernel(*problem, **options):
    """With the Gram matrix in one tile, as the first of several saves no gradient."""
    return gf.influence_scores(*problem, curvature="kernel", **options | {"max_memory": 40_000})


CALLS = {
    "influence_scores": gf.influence_scores,
    "class_sensitivity": lambda *a, **k: (
        gf.class_sensitivity(*a, curvature="ekfac", per_class=3, **k).stderr
    ),
    "top_influences": lambda *a, **k: gf.top_influences(*a, 3, curvature="kfac", **k).scores,
    "mean_influence": gf.mean_influence,
    "self_influence": lambda model, train, _, **k: gf.self_influence(model, train, **k),
    "token_influence": gf.token_influence,
    "fit_curvature": _fitted,
    "kernel": _kernel,
    "dense": lambda *a, **k: gf.influence_scores(*a, curvature="hessian", **k),
    "iterative": _iterative(gf.influence_scores),
    "iterative mean": _iterative(gf.mean_influence),
}


def _run_until_killed(name, folder, files, in_mid_write):
    """Dies once it has stored so many files, or just before the last of them takes its place."""
    replace, count = Path.replace, iter(range(1, 1000))

    def dying(source, target):
        is_last = next(count) == files
        if is_last and in_mid_write:
            os.truncate(source, 50)
        else:
            replace(source, target)
        if is_last:
            os.kill(os.getpid(), signal.SIGKILL)

    Path.replace = dying
    CALLS[name](*stored.problem(), resume_dir=folder, max_memory=LIMIT)


def _counted(name, **options):
    """The result, and how many examples' gradients it took."""
    (model, *data), rows = stored.problem(), []

    def watch(module, inputs, output):
        output.register_hook(lambda gradient: rows.append(len(output)))

    model.register_forward_hook(watch)
    return CALLS[name](model, *data, **{"max_memory": LIMIT, **options}), sum(rows)


def _stamps(folder):
    return {
        file.name: (file.stat().st_ino, file.stat().st_mtime_ns) for file in folder.glob("[!.]*")
    }


@pytest.mark.slow
@pytest.mark.xdist_group("killed")
@pytest.mark.parametrize("name", CALLS)
def test_a_killed_process_resumes_to_the_same_bits(name, tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "gengap_fast", "torch._dynamo"])
    expected, _ = _counted(name)
    _, whole = _counted(name, resume_dir=tmp_path / "whole")
    total, costs = len(_stamps(tmp_path / "whole")), []
    points = sorted({1, 2, 3, total - 1, total} & set(range(1, total + 1)))
    for files, in_mid_write in [(1, True), *((k, False) for k in points), (total, True)]:
        folder = tmp_path / f"{files}-{in_mid_write}"
        process = context.Process(
            target=_run_until_killed, args=(name, folder, files, in_mid_write)
        )
        process.start()
        process.join(120)
        assert process.exitcode == -signal.SIGKILL
        kept = _stamps(folder)
        assert len(kept) == files - in_mid_write

        result, cost = _counted(name, resume_dir=folder)
        assert torch.equal(result, expected)
        assert kept.items() <= _stamps(folder).items()
        assert sorted(os.listdir(folder)) == sorted(_stamps(tmp_path / "whole"))
        costs += [] if in_mid_write else [cost]
    # The first file only marks the folder. The rest save work, but for the last of a dense fit.
    # Checking the mark takes up to two passes fewer than making it.
    assert whole - costs[0] in (0, 1, 2)
    assert costs[0] > costs[1]
    assert costs == sorted(costs, reverse=True)
    assert costs[-1] < costs[1]


@pytest.mark.parametrize("name", ["influence_scores", "top_influences", "self_influence"])
@pytest.mark.parametrize(("first", "second"), [(LIMIT, 6000), (6000, LIMIT), (6000, None)])
def test_resuming_with_other_tiles(name, first, second, tmp_path):
    expected, _ = _counted(name, resume_dir=tmp_path, max_memory=first)
    for file in sorted(tmp_path.glob("tile-*"))[::2]:
        file.unlink()
    for _ in range(2):
        assert_close(_counted(name, resume_dir=tmp_path, max_memory=second)[0], expected, 1e-12)


STORED = ["class_sensitivity", "top_influences", "mean_influence"]


@pytest.mark.parametrize("name", STORED)
def test_version_1_goes_on_with_its_finished_fit(name, tmp_path):
    folder = shutil.copytree(stored.FOLDER / f"resume-1-{name}", tmp_path / "copy")
    kept = _stamps(folder)
    with pytest.warns(UserWarning, match="drawn labels") as caught:
        result, _ = _counted(name, resume_dir=folder)
    assert len(caught) == 1
    assert_close(result, stored.results()[f"resume-1-{name}"], 1e-9)
    assert kept.items() < _stamps(folder).items()


@pytest.mark.parametrize("name", STORED)
def test_an_unfinished_fit_of_version_1_starts_again(name, tmp_path):
    folder = shutil.copytree(stored.FOLDER / f"resume-1-{name}", tmp_path / "copy")
    (folder / "stage-curvature.safetensors").unlink()
    for _ in range(2):
        assert torch.equal(_counted(name, resume_dir=folder)[0], _counted(name)[0])
    stage = resume.FORMAT.read(folder / "stage-curvature.safetensors")
    assert stage.fields["contents"]["estimator"] == "random signs"


def test_version_1_goes_on_with_its_own_curvature_and_not_with_a_new_one(tmp_path):
    (model, train, test), name = stored.problem(), "resume-1-fitted"
    options = {"resume_dir": shutil.copytree(stored.FOLDER / name, tmp_path / name)}
    with pytest.raises(ValueError, match="estimator was 'drawn labels', and is now 'random signs'"):
        gf.influence_scores(
            model, train, test, curvature=gf.fit_curvature(model, train, seed=3), **options
        )
    with pytest.warns(UserWarning, match="drawn labels"):
        old = gf.load_curvature(stored.FOLDER / "curvature-1-ekfac.safetensors", model)
    scores = gf.influence_scores(model, train, test, curvature=old, **options)
    assert_close(scores, stored.results()["curvature-1-ekfac"], 1e-10)


def test_version_2_goes_on_with_a_fitted_curvature(tmp_path):
    (model, train, test), name = stored.problem(), "resume-2-fitted"
    folder = shutil.copytree(stored.FOLDER / name, tmp_path / name)
    old = gf.load_curvature(stored.FOLDER / "curvature-2-ekfac.safetensors", model)
    for curvature in old, gf.fit_curvature(model, train, seed=3):
        found = gf.influence_scores(model, train, test, curvature=curvature, resume_dir=folder)
        assert_close(found, gf.influence_scores(model, train, test, curvature=old), 1e-9)


@pytest.mark.parametrize(("version", "name"), [*((2, k) for k in STORED), (3, STORED[0])])
def test_a_stored_folder_goes_on(version, name, tmp_path):
    folder = shutil.copytree(stored.FOLDER / f"resume-{version}-{name}", tmp_path / "copy")
    kept = _stamps(folder)
    assert_close(_counted(name, resume_dir=folder)[0], _counted(name)[0], 1e-9)
    assert kept.items() < _stamps(folder).items()


@pytest.mark.parametrize("version", [1, 2])
def test_the_default_says_how_an_old_folder_goes_on(version, tmp_path):
    folder = shutil.copytree(stored.FOLDER / f"resume-{version}-class_sensitivity", tmp_path / "a")
    kept = _stamps(folder)
    with pytest.raises(ValueError, match='Pass curvature="ekfac" to go on'):
        gf.class_sensitivity(*stored.problem(), per_class=3, resume_dir=folder)
    assert _stamps(folder) == kept


def _changed_weight(arguments):
    arguments["model"][3].bias.data[0] += 1e-9


def _changed_pixel(arguments):
    arguments["test"][0][2, 1] += 1e-9


def _other_activation(arguments):
    arguments["model"][2] = nn.Softsign()


def _fitted_curvature(arguments):
    arguments["curvature"] = gf.fit_curvature(arguments["model"], arguments["train"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_changed_weight, "other weights: the values of '3.bias'"),
        (_changed_pixel, r"other data: test was \(4 examples"),
        (lambda a: a.update(train=[t.flip(0) for t in a["train"]]), "other data: train"),
        ({"damping": 0.1}, "damping was None, and is now 0.1"),
        ({"curvature": "kfac"}, "curvature was 'auto', and is now 'kfac'"),
        (_fitted_curvature, "curvature was 'auto', and is now 'fitted ekfac'"),
        ({"seed": 1}, "seed was 0"),
        ({"per_class": 2}, "per_class was None"),
        ({"params": "0.*"}, "params was"),
        ({"test_groups": [0, 0, 1, 1]}, "test_groups was"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.01)}, "another loss or forward"),
        (_other_activation, "another loss or forward"),
    ],
)
def test_a_folder_of_another_call_is_refused(change, message, tmp_path):
    arguments = dict(zip(("model", "train", "test"), stored.problem(), strict=True))
    gf.class_sensitivity(**arguments, resume_dir=tmp_path)
    kept = _stamps(tmp_path)
    change(arguments) if callable(change) else arguments.update(change)
    with pytest.raises(ValueError, match=message):
        gf.class_sensitivity(**arguments, resume_dir=tmp_path)
    assert _stamps(tmp_path) == kept


def test_another_function_or_another_fit_is_refused(tmp_path):
    model, train, test = stored.problem()

    def scores(function=gf.influence_scores, data=train, **options):
        curvature = gf.fit_curvature(model, data, **options)
        return function(model, train, test, curvature=curvature, resume_dir=tmp_path)

    assert torch.equal(scores(), scores(batch_size=3))
    for options, message in [
        ({"function": gf.mean_influence}, "call was 'influence_scores'"),
        ({"fisher": "exact"}, "curvature fisher was 'sampled'"),
        ({"data": test}, "curvature data was '10 examples"),
    ]:
        with pytest.raises(ValueError, match=message):
            scores(**options)


def test_damaged_and_foreign_files_are_refused(tmp_path):
    model, train, test = stored.problem()

    def scores(folder, **options):
        return gf.influence_scores(model, train, test, resume_dir=tmp_path / folder, **options)

    expected, _ = scores("own"), scores("other", damping=1)
    (tile,) = (tmp_path / "own").glob("tile-*")
    os.truncate(tile, tile.stat().st_size - 8)
    with pytest.raises(ValueError, match=f"{tile.name} is cut off.*Delete that file"):
        scores("own")
    shutil.copy(tmp_path / "other" / tile.name, tile)
    with pytest.raises(ValueError, match=f"{tile.name} was written by another call"):
        scores("own")
    tile.unlink()
    assert torch.equal(scores("own"), expected)

    with pytest.raises(ValueError, match="is a file"):
        scores(tile)
    (tmp_path / "own" / "call.safetensors").unlink()
    with pytest.raises(ValueError, match=r"but not the call\.safetensors"):
        scores("own")
    resume.FORMAT._replace(version=4).write(tmp_path / "newer" / resume.CALL_FILE, Record({}, {}))
    with pytest.raises(ValueError, match="format version 4, which is newer"):
        scores("newer")


def test_a_full_disk_leaves_the_finished_stages(tmp_path, full_disk):
    model, data = nn.Linear(3, 3), (torch.randn(200, 3), torch.arange(200) % 3)
    (tmp_path / "notes.txt").write_text("mine")
    with full_disk(20_000), pytest.raises(OSError, match=r"tile-.* could not be written"):
        gf.influence_scores(model, data, data, resume_dir=tmp_path)
    kept = _stamps(tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted(kept)
    assert {"notes.txt", "stage-curvature.safetensors"} < kept.keys()
    result = gf.influence_scores(model, data, data, resume_dir=tmp_path)
    assert torch.equal(result, gf.influence_scores(model, data, data))
    assert kept.items() < _stamps(tmp_path).items()


@pytest.mark.parametrize("name", ["influence_scores", "top_influences", "class_sensitivity"])
def test_tiles_of_two_processes_that_overlap_count_once(name, tmp_path):
    expected, _ = _counted(name, resume_dir=tmp_path / "first")
    shutil.copytree(tmp_path / "first", tmp_path / "second", ignore=shutil.ignore_patterns("tile*"))
    _counted(name, resume_dir=tmp_path / "second", max_memory=6000)
    for file in sorted((tmp_path / "second").glob("tile-*"))[::2]:
        shutil.copy(file, tmp_path / "first")
    for _ in range(2):
        assert_close(_counted(name, resume_dir=tmp_path / "first")[0], expected, 1e-12)


def _weighted(rare):
    return nn.CrossEntropyLoss(torch.tensor([1, 1, rare]), reduction="sum")


@pytest.mark.parametrize(
    ("dtype", "before", "after"),
    [
        (torch.bfloat16, {}, {"loss": nn.CrossEntropyLoss(label_smoothing=0.05)}),
        (torch.float32, {"loss": _weighted(1.0)}, {"loss": _weighted(2.0)}),
        (torch.float32, {}, {"forward": lambda model, x: model[2](model[:2](x).detach())}),
    ],
    ids=["hidden by rounding", "of a rare class", "of the gradient alone"],
)
def test_a_slight_change_of_loss_is_refused(dtype, before, after, tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    data = torch.randn(3000, 6), torch.arange(3000) % 2
    data[1][1000] = 2
    curvature = gf.fit_curvature(model, data, fisher="empirical", resume_dir=tmp_path, **before)
    gf.fit_curvature(model, data, fisher="empirical", resume_dir=tmp_path, batch_size=7, **before)
    with pytest.raises(ValueError, match="another loss or forward"):
        gf.fit_curvature(model, data, fisher="empirical", resume_dir=tmp_path, **after)
    with pytest.raises(ValueError, match="another loss or forward"):
        gf.self_influence(model, data, curvature=curvature, **after)
