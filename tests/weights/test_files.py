import argparse
import collections
import datetime
import json
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from gengap_fast import Monitor, layer_angle_distance, layer_geometry, pairwise_angle_distance
from tests import zoo
from tests.oracles import layer_distance

NAMES = ("0.weight", "4.weight", "8.weight")


class Settings:
    pass


def trained_optimizer(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def everything_beside(model):
    optimizer = trained_optimizer(model)
    monitor = Monitor(model, optimizer, reference="start")
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "monitor": monitor.state_dict(),
        "args": argparse.Namespace(lr=0.1, data=Path("/data"), out=PureWindowsPath("C:/runs")),
        "best": np.float64(0.5),
        "epoch": np.int64(3),
        "losses": collections.defaultdict(list, train=[np.float32(1), 2.0]),
        "recent": collections.deque([1, 2], maxlen=5),
        "random": (np.random.get_state(), torch.get_rng_state()),
        "saved": datetime.datetime.now(datetime.UTC),
        "torch": torch.__version__,
    }


def pickled(wrap=lambda model: model.state_dict(), **options):
    return lambda model, path: torch.save(wrap(model), path, **options)


def as_safetensors(model, path):
    safetensors.torch.save_file(model.state_dict(), path)


def sharded(single_name, save):
    def write(model, folder):
        folder.mkdir()
        stem, suffix = single_name.split(".")
        homes = {
            name: f"{stem}-0000{1 + i % 2}-of-00002.{suffix}"
            for i, name in enumerate(sorted(model.state_dict()))
        }
        for home in set(homes.values()):
            save({k: v for k, v in model.state_dict().items() if homes[k] == home}, folder / home)
        index = json.dumps({"metadata": {}, "weight_map": homes})
        (folder / f"{single_name}.index.json").write_text(index, "utf-8-sig")

    return write


def in_folder(name, save):
    def write(model, folder):
        folder.mkdir()
        save(model, folder / name)
        if name != "last.pt":
            torch.save(trained_optimizer(model).state_dict(), folder / "optimizer.pt")

    return write


def zipped_again(model, path):
    torch.save(model.state_dict(), path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)


LAYOUTS = {
    "plain.pt": pickled(),
    "pytorch_model.bin": pickled(),
    "old format.pth": pickled(_use_new_zipfile_serialization=False),
    "zipped again.pt": zipped_again,
    "model.safetensors": as_safetensors,
    "safetensors with no suffix": as_safetensors,
    "pickled.safetensors": pickled(),
    "wrapped.pt": pickled(lambda m: nn.DataParallel(torch.compile(m)).cpu().state_dict()),
    "state_dict.pt": pickled(lambda m: {"state_dict": m.state_dict(), **everything_beside(m)}),
    "model.pth.tar": pickled(lambda m: {**everything_beside(m), "model": m.state_dict()}),
    "any key.pt": pickled(lambda m: {**everything_beside(m), "my_cnn": m.state_dict()}),
    "twice nested.pt": pickled(lambda m: {"run": {"model": m.state_dict(), "step": 1}}),
    "tuple.pt": pickled(lambda m: (m.state_dict(), trained_optimizer(m).state_dict(), 7)),
    "flat.pt": pickled(lambda m: {**m.state_dict(), "epoch": 1, "betas": [0.9, 0.99]}),
    "safetensors shards": sharded("model.safetensors", safetensors.torch.save_file),
    "pickled shards": sharded("pytorch_model.bin", torch.save),
    "shards of another name": sharded("unet.safetensors", safetensors.torch.save_file),
    "trainer's folder": in_folder("model.safetensors", as_safetensors),
    "folder of one file": in_folder("last.pt", pickled()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_the_same_as_the_model(tmp_path, name):
    saved, other = zoo.cnn(), zoo.cnn()
    LAYOUTS[name](saved, path := tmp_path / name)
    expected = [layer_distance(saved.get_parameter(n), other.get_parameter(n)) for n in NAMES]
    geometry = layer_geometry(path, other)
    assert geometry.names == NAMES
    assert geometry.distance.tolist() == pytest.approx(expected, rel=1e-12)
    assert layer_angle_distance(saved, str(path)) == layer_angle_distance(path, path) == 0


@pytest.mark.parametrize("name", ["safetensors shards", "trainer's folder", "folder of one file"])
def test_the_case_of_a_suffix_does_not_matter(tmp_path, name):
    LAYOUTS[name](saved := zoo.cnn(), folder := tmp_path / "saved")
    whole = [file for file in folder.iterdir() if "-of-" not in file.name]
    files = [file.rename(file.with_suffix(file.suffix.upper())) for file in whole]
    for path in (folder, min(files)):
        assert layer_angle_distance(saved, path) == 0


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_files_are_widened_exactly(tmp_path, save, dtype):
    weight = torch.randn(33, 7)
    save({"w": weight.to(dtype)}, path := tmp_path / "file")
    assert layer_angle_distance(path, {"w": weight.to(dtype).double()}) == 0
    expected = layer_distance(weight, weight.to(dtype))
    assert layer_angle_distance(path, {"w": weight}).item() == pytest.approx(expected, rel=1e-9)


def test_views_in_a_file(tmp_path):
    base = torch.randn(9, 9)
    views = {"transposed": base.T, "slice": base[1::2, 3:], "empty": base[:0]}
    torch.save(views, path := tmp_path / "views.pt")
    assert layer_angle_distance(path, {k: v.clone().contiguous() for k, v in views.items()}) == 0


def test_a_file_saved_on_a_gpu(tmp_path, monkeypatch):
    model = zoo.mlp()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(model.state_dict(), tmp_path / "gpu.pt")
    assert layer_angle_distance(tmp_path / "gpu.pt", model) == 0


def test_classes_that_the_user_has_allowed_still_load(tmp_path):
    model = zoo.mlp()
    content = {"model": model.state_dict(), "own": Settings(), **everything_beside(model)}
    torch.save(content, path := tmp_path / "own.pt")
    allowed = [Settings, np.ndarray, np.dtype, np.float64(0).__reduce__()[0], argparse.Namespace]
    with torch.serialization.safe_globals(allowed):
        assert layer_angle_distance(path, model) == 0
        assert set(allowed) <= set(torch.serialization.get_safe_globals())


def test_a_generator_cannot_reuse_a_file(tmp_path):
    def rewritten(path):
        for _ in range(2):
            torch.save(zoo.mlp().state_dict(), path)
            yield path

    with pytest.raises(ValueError, match=r"yields .*last.pt' twice"):
        pairwise_angle_distance(rewritten(tmp_path / "last.pt"))


def test_a_tied_name_that_safetensors_dropped(tmp_path):
    build = zoo.AWKWARD["tied embedding and head"][0]
    model = build()
    safetensors.torch.save_model(model, path := tmp_path / "tied.safetensors")
    (kept,) = safetensors.torch.load_file(path).keys() & {"embedding.weight", "head.weight"}
    other_name = {"embedding.weight": "head.weight", "head.weight": "embedding.weight"}[kept]
    assert layer_geometry(model, path).distance.tolist() == [0]
    assert layer_geometry(path, {other_name: model.head.weight}).distance.tolist() == [0]


def test_safetensors_layers_take_the_order_of_the_side_that_has_one(tmp_path):
    def build():
        return zoo.Net(None, **{name: nn.Linear(2, 2) for name in ("z", "h10", "h2")})

    saved, other = build(), build()
    as_safetensors(saved, path := tmp_path / "model.safetensors")
    taus = [1, 2, 3]
    assert layer_angle_distance(path, other, tau=taus) == layer_angle_distance(
        saved, other, tau=taus
    )
    assert layer_geometry(path, path).names == ("h2.weight", "h10.weight", "z.weight")
    with pytest.warns(UserWarning, match="does not keep the model's order, so tau"):
        layer_angle_distance(path, path, tau=taus)
    with pytest.warns(UserWarning, match="so a list of tensors"):
        layer_angle_distance(path, [module.weight for module in saved.children()])


def test_several_sets_of_weights_are_never_passed_over_in_silence(tmp_path):
    model, average = zoo.mlp(), zoo.mlp()
    path = tmp_path / "both.pt"
    torch.save({"ema": average.state_dict(), "model": model.state_dict()}, path)
    with pytest.warns(UserWarning, match=r"under 'model' in .*both.pt.*also has 'ema'"):
        assert layer_angle_distance(path, model) == 0
    torch.save({"g": average.state_dict(), "d": model.state_dict()}, path)
    with pytest.raises(ValueError, match=r"both.pt' holds weights under several keys: 'g', 'd'"):
        layer_angle_distance(path, model)


def test_a_grown_vocabulary_names_the_files_the_layer_and_both_shapes(tmp_path):
    for rows in (5, 8):
        torch.save({"head.weight": torch.ones(rows, 2)}, tmp_path / f"{rows}.pt")
    with pytest.raises(ValueError, match=r"head.weight.*\(5, 2\).*5.pt.*\(8, 2\).*8.pt.*layers="):
        layer_angle_distance(tmp_path / "5.pt", tmp_path / "8.pt")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda value, path: torch.save(value, path, _use_new_zipfile_serialization=False),
        lambda value, path: torch.save(value, path, pickle_protocol=4),
        lambda value, path: path.write_bytes(pickle.dumps(value)),
    ],
)
def test_nothing_in_a_file_runs(tmp_path, monkeypatch, save):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    allowed = torch.serialization.get_safe_globals()
    args = argparse.Namespace(extra=Touches(tmp_path / "ran"))
    save({"model": zoo.mlp().state_dict(), "args": args}, tmp_path / "bad.pt")
    with pytest.raises(ValueError, match=r"bad.pt.*nothing was run"):
        layer_angle_distance(tmp_path / "bad.pt", zoo.mlp())
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("name", ["plain.pt", "old format.pth", "model.safetensors"])
def test_a_file_cut_off_anywhere_is_refused(tmp_path, name):
    LAYOUTS[name](zoo.cnn(), path := tmp_path / name)
    content = path.read_bytes()
    for length in [1, 4, 8, 9, *range(20, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=rf"Cannot read .*{name}.*(cut off|damaged)"):
            layer_angle_distance(path, path)


def folder_with(*names):
    def write(path):
        path.mkdir()
        for name in names:
            (path / name).touch()

    return write


def shards_but(change):
    def write(path):
        LAYOUTS["pickled shards"](zoo.mlp(), path)
        change(path / "pytorch_model-00002-of-00002.bin", path / "pytorch_model.bin.index.json")

    return write


def saving(value):
    return lambda path: torch.save(value, path)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "no such file"),
        (Path.touch, "it is empty"),
        (lambda p: p.write_text("version https://git-lfs.github.com/spec/v1\noid"), "Git LFS"),
        (lambda path: path.write_text("<html>403</html>"), "neither a torch nor a safetensors"),
        (lambda path: zipfile.ZipFile(path, "w").close(), "not one that torch.save wrote"),
        (lambda path: torch.jit.script(zoo.mlp()).save(path), "TorchScript"),
        (lambda path: torch.save(zoo.mlp(), path), r"would run code \(torch.nn.*Sequential\)"),
        (lambda p: torch.save(trained_optimizer(zoo.mlp()).state_dict(), p), "an optimizer"),
        (lambda path: torch.save({"a": [1]}, path, pickle_protocol=4), "pickle protocol 4"),
        (saving(argparse.Namespace()), "holds no tensors"),
        (saving({"epoch": 3}), "has no layers"),
        (saving({"w": torch.ones(2, 2), "v": np.ones((2, 2))}), "'v'.*NumPy array"),
        (saving({"fc.weight": torch.ones(2, 2, dtype=torch.int8)}), "quantized"),
        (saving({"_flat_param": torch.ones(4), "w": torch.ones(2, 2)}), "FSDP1"),
        (saving({"module": {"w": torch.ones(2, 2)}, "mp_world_size": 2}), "DeepSpeed"),
        (folder_with("zero_to_fp32.py", "latest"), "DeepSpeed"),
        (folder_with("__0_0.distcp", ".metadata"), "distributed checkpoint"),
        (folder_with("config.json"), "holds no file that ends in"),
        (folder_with("1.pt", "2.pt"), "several checkpoints: '1.pt', '2.pt'"),
        (shards_but(lambda shard, index: index.unlink()), "index .* is missing"),
        (
            shards_but(lambda shard, index: index.write_text('{"weight_')),
            "cut off, or is not valid JSON",
        ),
        (shards_but(lambda shard, index: shard.unlink()), "00002-of-00002.bin.*no such file"),
        (shards_but(lambda shard, index: torch.save({}, shard)), "lacks '0.weight'"),
    ],
)
def test_bad_files_are_named_with_the_cause(tmp_path, write, message):
    write(path := tmp_path / "culprit")
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        layer_angle_distance(path, path)
    assert "culprit" in str(caught.value)


def test_a_missing_file_is_also_a_file_not_found_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        layer_angle_distance(tmp_path / "nowhere", zoo.mlp())


MEASURE_MEMORY = """
import re, sys, threading, pathlib, torch, gengap_fast

def allocated():
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

def watch():
    while not done.wait(0.001):
        sizes.append(allocated())

gengap_fast.layer_angle_distance(torch.ones(10**6), torch.ones(10**6))
sizes, done = [allocated()], threading.Event()
threading.Thread(target=watch, daemon=True).start()
files = sorted(pathlib.Path(sys.argv[1]).iterdir())
two = gengap_fast.layer_angle_distance(*files)
matrix = gengap_fast.pairwise_angle_distance(iter(files))
done.set()
print(max(sizes) - sizes[0], two.item(), matrix[0, 1].item())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_files_take_less_memory_than_one_layer(tmp_path):
    weights = {f"{layer}.weight": torch.ones(2048, 1024) for layer in range(24)}
    torch.save({"model": weights}, tmp_path / "a.pt")
    weights = {name: -weight.bfloat16() for name, weight in weights.items()}
    safetensors.torch.save_file(weights, tmp_path / "b.safetensors")
    printed = subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, tmp_path])
    growth, *distances = map(float, printed.split())
    assert growth < 4 * 2048 * 1024
    assert distances == pytest.approx([48, 48])


def hub_folder(name):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))


@pytest.mark.pretrained
def test_distilgpt2_with_its_tied_head(tmp_path):
    from transformers import AutoModelForCausalLM

    folder = hub_folder("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert "lm_head.weight" not in safetensors.torch.load_file(folder / "model.safetensors")
    model.save_pretrained(tmp_path, max_shard_size="200MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    for a, b in [(model, folder), (folder, model.transformer), (tmp_path, folder)]:
        assert layer_geometry(a, b).distance.tolist() == [0] * (2 + 6 * 4)
    model.lm_head.weight.data = -model.lm_head.weight.data
    assert layer_angle_distance(model, folder).item() == pytest.approx(2)
    assert pairwise_angle_distance([folder, model, tmp_path])[1].tolist() == pytest.approx(
        [2, 0, 2]
    )


@pytest.mark.pretrained
def test_distilbert_against_its_fine_tune_with_another_head():
    base = hub_folder("distilbert/distilbert-base-uncased")
    tuned = hub_folder("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    with pytest.raises(ValueError, match=r"lacks 'classifier.weight.*vocab_transform.*layers="):
        layer_angle_distance(base, tuned)
    geometry = layer_geometry(base, tuned, layers=["*_lin.weight", "*.lin?.weight"])
    assert len(geometry.names) == 6 * 6
    a, b = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (base, tuned))
    for name, distance in zip(geometry.names, geometry.distance.tolist(), strict=True):
        if re.search(r"layer\.[05]\.attention", name):
            assert distance == pytest.approx(layer_distance(a[name], b[name]), rel=1e-9)
        assert 0 < distance < 0.2
