import copy
import json
import os
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from gengap_fast import fit_curvature, influence_scores, load_curvature
from tests import stored, zoo
from tests.oracles import assert_close

FORMS = {
    "identity": {"kind": "identity"},
    "kfac": {"kind": "kfac", "fisher": "empirical"},
    "ekfac": {"kind": "ekfac", "seed": 3},
    "dense": {"kind": "hessian"},
    "iterative": {"kind": "ggn", "solver": "iterative"},
    "kernel": {"kind": "kernel"},
    "landmarks": {"kind": "kernel", "rank": 4},
}
SINCE = {"ekfac": 2, "kernel": 3, "landmarks": 3}


@pytest.fixture
def saved(tmp_path):
    model, data = zoo.cnn(), zoo.labelled(6, 2, 8, 8)
    fit_curvature(model, data).save(tmp_path / "curvature")
    return tmp_path / "curvature", model, data


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.real_device("pickles tensors")
def test_a_loaded_curvature_gives_the_same_bits(form, tmp_path):
    model, train, test = zoo.cnn(), zoo.labelled(6, 2, 8, 8), zoo.labelled(2, 2, 8, 8)
    fitted = fit_curvature(model, train, params="[018].*", **FORMS[form])
    fitted.save(path := str(tmp_path / "new folder" / "é.safetensors"))
    expected = influence_scores(model, train, test, curvature=fitted, damping=9)
    # A wrapper's prefix is no part of the weights.
    twin = nn.DataParallel(copy.deepcopy(model).requires_grad_(False))
    for again in (load_curvature(path, twin), pickle.loads(pickle.dumps(fitted))):
        assert (again.to_dict(), repr(again)) == (fitted.to_dict(), repr(fitted))
        assert torch.equal(
            influence_scores(twin, train, test, curvature=again, damping=9), expected
        )
    assert json.loads(json.dumps(fitted.to_dict()))["kind"] == FORMS[form]["kind"]
    assert os.listdir(tmp_path / "new folder") == ["é.safetensors"]


@pytest.mark.parametrize(
    ("version", "form"), [(v, k) for v in (1, 2, 3) for k in FORMS if v >= SINCE.get(k, 1)]
)
def test_a_stored_file_opens(version, form):
    model, train, test = stored.problem()
    loaded = load_curvature(stored.FOLDER / f"curvature-{version}-{form}.safetensors", model)
    fitted = fit_curvature(model, train, **FORMS[form])
    damping = fitted.damping and pytest.approx(fitted.damping, rel=1e-9)
    assert loaded.to_dict() == fitted.to_dict() | {"damping": damping}
    assert_close(
        *(influence_scores(model, train, test, curvature=c) for c in (loaded, fitted)), 1e-8
    )


def _fields(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fields"])


def test_drawn_labels_serve_as_they_were_stored_with_one_warning(tmp_path):
    (model, train, test), path = stored.problem(), stored.FOLDER / "curvature-1-ekfac.safetensors"
    for _ in range(2):
        with pytest.warns(UserWarning, match="drawn labels.*Fit it again") as caught:
            loaded = load_curvature(path, model)
        assert len(caught) == 1
        scores = influence_scores(model, train, test, curvature=loaded)
        assert_close(scores, stored.results()["curvature-1-ekfac"], 1e-10)
        loaded.save(path := tmp_path / "again")
        assert _fields(path)["estimator"] == "drawn labels"
    fit_curvature(model, train).save(path)
    assert _fields(path)["estimator"] == "random signs"


def test_class_weights_that_cancelled_in_version_1_serve_the_unweighted_loss():
    model, train, test = stored.problem()
    loaded = load_curvature(stored.FOLDER / "curvature-1-weighted.safetensors", model)
    fitted = fit_curvature(model, train, fisher="exact")
    assert_close(
        *(influence_scores(model, train, test, curvature=c) for c in (loaded, fitted)), 1e-8
    )
    with pytest.raises(ValueError, match=r"class weights cancel.*unweighted loss"):
        influence_scores(model, train, test, curvature=loaded, loss=stored.WEIGHTED)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m[4].weight.data.view(-1)[5:6].add_(1e-6), "values of '4.weight'"),
        (lambda m: m[1].running_mean.add_(1), "values of '1.running_mean'"),
        (
            lambda m: m.double(),
            r"'0.weight' is torch.float64 \[4, 2, 3, 3\], against torch.float32",
        ),
        (lambda m: m.append(nn.Linear(3, 3)), "only one of the two models has '9.bias'"),
    ],
)
def test_other_weights_are_refused(saved, change, message):
    path, model, data = saved
    loaded = load_curvature(path, model)
    change(model)
    with pytest.raises(ValueError, match=f"other weights.*{message}"):
        load_curvature(path, model)
    with pytest.raises(ValueError, match=f"have changed.*{message}"):
        influence_scores(model, data, data, curvature=loaded)


def test_another_model_or_loss_is_refused(saved):
    path, model, data = saved
    loaded = load_curvature(path, model.to(memory_format=torch.channels_last))
    with pytest.raises(ValueError, match="only one of the two models"):
        influence_scores(nn.Linear(2, 2), data, data, curvature=loaded)
    influence_scores(model, data, data, curvature=loaded, loss=F.cross_entropy)
    smoothed = nn.CrossEntropyLoss(label_smoothing=0.5)
    for other in ({"loss": smoothed}, {"forward": lambda model, x: 2 * model(x)}):
        with pytest.raises(ValueError, match="another loss or forward"):
            influence_scores(model, data, data, curvature=loaded, **other)


@pytest.mark.host_only("writes to the very tensor that was fitted")
def test_an_iterative_curvature_needs_its_own_data(tmp_path):
    model, fit, other = nn.Linear(3, 3).double(), zoo.labelled(9, 3), zoo.labelled(11, 3)
    dense, iterative = (
        fit_curvature(model, fit, kind="ggn", solver=s) for s in ("dense", "iterative")
    )
    expected = influence_scores(model, other, other, curvature=dense)
    assert_close(influence_scores(model, other, other, curvature=iterative), expected, 1e-9)
    iterative.save(tmp_path / "file")
    fit[0][0] += 1
    for curvature in (iterative, load_curvature(tmp_path / "file", model)):
        with pytest.raises(ValueError, match=r"\(9 examples.*train is other data"):
            influence_scores(model, other, other, curvature=curvature)


def _with_header(path, **changes):
    with safe_open(path, "pt") as file:
        header = file.metadata()
    save_file({name: t.clone() for name, t in load_file(path).items()}, path, header | changes)


def _flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is cut off"),
        (lambda path: os.truncate(path, 100), "is cut off"),
        (lambda path: os.truncate(path, 0), "is cut off"),
        (lambda path: torch.save({}, path), "is not a gengap_fast curvature file"),
        (lambda path: save_file({"x": torch.ones(1)}, path), "is not a gengap_fast curvature"),
        (_flip_a_bit, "is damaged"),
        (lambda path: _with_header(path, fields="{}"), "is damaged"),
        (lambda path: _with_header(path, version="4"), "has format version 4, which is newer"),
        (os.remove, "no file"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    path, model, _ = saved
    damage(path)
    with pytest.raises(ValueError, match=message) as caught:
        load_curvature(path, model)
    assert str(path) in str(caught.value)


def test_a_full_disk_leaves_the_earlier_file(saved, full_disk):
    path, model, data = saved
    before, other = path.read_bytes(), fit_curvature(model, data, kind="kfac")
    with full_disk(5000), pytest.raises(OSError, match="could not be written"):
        other.save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])
    other.save(path)
    assert load_curvature(path, model).kind == "kfac"


def test_a_link_and_the_umask_are_honoured(saved):
    path, model, data = saved
    (link := path.with_name("link")).symlink_to(path)
    fit_curvature(model, data, kind="kfac").save(link)
    (plain := path.with_name("plain")).touch()
    assert (link.is_symlink(), load_curvature(path, model).kind) == (True, "kfac")
    assert path.stat().st_mode == plain.stat().st_mode
