"""What cannot fit the disk is refused before the work, and what just fits is not."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gengap_fast as gf
from tests import stored, zoo
from tests.data.test_forms import Items, Stream


@pytest.fixture
def leave(monkeypatch):
    def set_free(size, total=1 << 40):
        usage = SimpleNamespace(total=total, free=size)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)

    return set_free


def test_an_index_is_sized_before_any_example_is_read(tmp_path):
    data = Items(10**9, lambda index: pytest.fail("an example was read"))
    with pytest.raises(OSError, match=r"needs 9\d\d\.\d TiB.*example_bytes"):
        gf.build_index(nn.Linear(4, 3), data, tmp_path / "a" / "b", example_bytes=1 << 20)
    assert not any(tmp_path.iterdir())


def test_an_index_counts_what_is_already_written(tmp_path, leave):
    model, data, size = zoo.mlp(), zoo.labelled(128, 6), 128 * (4096 + 20)
    leave(size - 1)
    with pytest.raises(ValueError, match="An index of 128 examples"):
        gf.build_index(model, Stream(*data), tmp_path, curvature="identity")
    assert not any(tmp_path.iterdir())
    leave(size)
    expected = gf.build_index(model, data, tmp_path, curvature="identity").self_influence
    leave(0)
    assert len(gf.build_index(model, data, tmp_path, curvature="identity")) == 128
    (tmp_path / "shard-0-64.safetensors").unlink()
    with pytest.raises(ValueError, match="An index of 128 examples"):
        gf.build_index(model, data, tmp_path, curvature="identity")
    leave(size // 2 + 1000)
    found = gf.build_index(model, data, tmp_path, curvature="identity").self_influence
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    "call",
    [
        gf.influence_scores,
        gf.token_influence,
        lambda *a, **k: gf.retrain(*a, torch.ones(200, 200), **stored.RECIPE, **k),
        lambda *a, **k: gf.training_influence(*a, **stored.RECIPE, **k),
    ],
)
def test_a_resume_folder_is_sized_by_its_result(call, tmp_path, leave):
    data = zoo.labelled(200, 3)
    leave(4 * 200 * 200 - 1)
    with pytest.raises(ValueError, match=r"The work in resume_dir needs.*larger disk"):
        call(nn.Linear(3, 3), data, data, resume_dir=tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_file_is_sized_unless_the_disk_states_no_size(tmp_path, leave):
    curvature = gf.fit_curvature(model := zoo.mlp(), zoo.labelled(9, 6))
    leave(1000)
    with pytest.raises(OSError, match="file needs"):
        curvature.save(tmp_path / "file")
    leave(0, total=0)
    curvature.save(tmp_path / "file")
    assert gf.load_curvature(tmp_path / "file", model).n_train == 9
