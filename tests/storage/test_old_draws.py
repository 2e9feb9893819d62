"""What 0.2 stored over augmented data keeps its draws, and its runs are not mixed with new ones."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

import gengap_fast as gf
from tests import stored
from tests.oracles import assert_close

RESULTS = load_file(stored.FOLDER / "augmented-2" / "results.safetensors")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(stored.FOLDER / "augmented-2", tmp_path / "copy")


def test_a_resume_folder(folder):
    problem = stored.augmented_problem()
    for tile in (folder / "resume").glob("tile-*"):
        tile.unlink()
    found = gf.influence_scores(*problem, resume_dir=folder / "resume")
    assert_close(found, RESULTS["resume"], 1e-9)
    assert not torch.allclose(gf.influence_scores(*problem), found, 1e-3)


def test_a_curvature_and_an_index(folder):
    (model, train, _), test = stored.augmented_problem(), stored.problem()[2]
    curvature = gf.load_curvature(folder / "curvature.safetensors", model)
    found = gf.influence_scores(model, train, test, curvature=curvature, damping=0.5)
    assert_close(found, RESULTS["curvature"], 1e-8)
    top = gf.load_index(folder / "index", model).top(test, 2, train=train)
    assert_close(top.scores, RESULTS["index"], 1e-9)


def test_runs_whose_recipe_now_means_another_thing_are_refused(folder):
    (model, train, _), test = stored.augmented_problem(), stored.problem()[2]
    with pytest.raises(ValueError, match=r"augmentation was None, and is now 'new in each epoch'"):
        gf.retrain(model, train, test, [[1] * 8], resume_dir=folder / "retrain", **stored.RECIPE)
    weighted = shutil.copytree(stored.FOLDER / "resume-2-retrain-weighted", folder / "weighted")
    options = {"loss": stored.WEIGHTED, "resume_dir": weighted, **stored.RECIPE}
    with pytest.raises(ValueError, match=r"a batch's loss was None.*0\.2"):
        gf.retrain(*stored.problem(), stored.KEEP, **options)
