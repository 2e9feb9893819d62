"""Checkpoints as people save them, and those that are not sound."""

import copy
import json
import struct
import zipfile

import psutil
import pytest
import safetensors.torch
import torch
from torch import nn

from gengap_fast import layer_angle_distance, layer_geometry
from gengap_fast.weights.files.nesting import DEEPEST
from tests import zoo
from tests.oracles import layer_distance

SAVERS = {"pickled": torch.save, "safetensors": safetensors.torch.save_file}


def test_a_tied_head_counts_once_whichever_file_holds_it(tmp_path):
    a, b = (zoo.AWKWARD["tied embedding and head"][0]() for _ in range(2))
    expected = layer_angle_distance(a, b).item()

    def forms(model, stem):
        copies = {name: value.clone() for name, value in model.state_dict().items()}
        torch.save(model.state_dict(), tmp_path / f"{stem}.pt")
        safetensors.torch.save_file(copies, tmp_path / f"{stem} copied")
        del copies["head.weight"]
        safetensors.torch.save_file(copies, tmp_path / f"{stem} dropped")
        return [model, *tmp_path.glob(f"{stem}*")]

    others = forms(b, "b")
    for first in forms(a, "a"):
        for second in others:
            assert layer_angle_distance(first, second).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "index", ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json"]
)
def test_a_variant_is_read_unless_the_plain_weights_are_there(tmp_path, index):
    half, full = zoo.mlp().half(), zoo.mlp()
    shard = "model.fp16-00001-of-00001.safetensors"
    safetensors.torch.save_file(half.state_dict(), tmp_path / shard)
    homes = dict.fromkeys(half.state_dict(), shard)
    (tmp_path / index).write_text(json.dumps({"weight_map": homes}))
    assert layer_angle_distance(tmp_path, half) == 0
    torch.save(full.state_dict(), tmp_path / "pytorch_model.bf16.bin")
    with pytest.raises(ValueError, match="several checkpoints"):
        layer_angle_distance(tmp_path, half)
    torch.save(full.state_dict(), tmp_path / "pytorch_model.bin")
    assert layer_angle_distance(tmp_path, full) == 0


def test_an_averaged_copy_in_the_same_state_dict_is_never_taken_in_silence():
    model, average = zoo.mlp(), zoo.mlp()
    both = nn.ModuleDict({"ema": average, "model": model}).state_dict()
    with pytest.warns(UserWarning, match="'ema.'"):
        assert layer_angle_distance(both, model) == 0
    assert layer_angle_distance(both, average, layers="ema.*.weight") == 0
    with pytest.raises(ValueError, match="each of the prefixes"):
        layer_angle_distance(nn.ModuleDict({"a": average, "b": model}).state_dict(), model)


def test_a_file_that_is_larger_than_memory(tmp_path):
    size = 4 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    header = {
        "small": {"dtype": "F32", "shape": [1, 2], "data_offsets": [0, 8]},
        "large": {"dtype": "F32", "shape": [size // 4, 1], "data_offsets": [8, 8 + size]},
    }
    text = json.dumps(header).encode()
    with (tmp_path / "sparse").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + struct.pack("<2f", 3, 4))
        file.truncate(file.tell() + size)
    found = layer_geometry(tmp_path / "sparse", {"small": torch.ones(1, 2)}, layers="small")
    assert found.norm_a.tolist() == [5]
    (tmp_path / "sparse").unlink()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "names",
    [("fc.weight", "fc.weight.absmax"), ("fc.qweight", "fc.scales"), ("fc.W_q", "fc.nbits")],
)
def test_packed_weights_are_refused_in_any_dtype(dtype, names):
    state = {names[0]: torch.ones(8, 1, dtype=dtype), names[1]: torch.ones(2)}
    with pytest.raises(TypeError, match="quantized"):
        layer_angle_distance(state, state)
    layer = nn.Linear(1, 8).requires_grad_(False)
    layer.weight.data, layer.weight.quant_state = state[names[0]], object()
    with pytest.raises(TypeError, match="quantized"):
        layer_angle_distance(layer, layer)


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("rows", [0, 64])
def test_a_file_that_is_rewritten_during_the_call(tmp_path, saver, rows):
    SAVERS[saver]({"w": torch.ones(64, 512)}, path := tmp_path / "file")

    def rewrite(name, tensor):
        SAVERS[saver]({"w": torch.zeros(rows, 512)}, tmp_path / "new")
        path.write_bytes((tmp_path / "new").read_bytes())
        return True

    with pytest.raises(ValueError, match="changed during the call"):
        layer_angle_distance(path, {"w": torch.ones(64, 512)}, layers=rewrite)


def test_no_damaged_byte_gives_another_number(tmp_path):
    weights, path = {"w": torch.randn(3, 4), "v": torch.randn(2, 2)}, tmp_path / "file.pt"
    torch.save(weights, path)
    sound, refused = path.read_bytes(), 0
    for place in range(0, len(sound), 11):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 16]) + sound[place + 1 :])
        try:
            assert layer_geometry(path, weights).euclidean.tolist() == [0, 0]
        except ValueError:
            refused += 1
    assert refused > 20
    place = sound.index(weights["w"].numpy().tobytes())
    path.write_bytes(sound[:place] + b"\1\2" + sound[place + 2 :])
    with pytest.raises(ValueError, match=r"checksum of .* fails"):
        layer_angle_distance(path, weights)


def test_a_file_with_no_checksums_opens(tmp_path):
    a, b = torch.randn(2, 3, 4)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": a}, tmp_path / "file.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    with zipfile.ZipFile(tmp_path / "file.pt") as archive:
        assert archive.testzip()
    found = layer_angle_distance(tmp_path / "file.pt", {"w": b})
    assert found.item() == pytest.approx(layer_distance(a, b))


def test_nesting_has_a_limit_and_shared_branches_are_walked_once(tmp_path):
    model, shared = zoo.mlp(), [0]
    for _ in range(DEEPEST - 4):
        shared = [shared, shared]
    nested = copy.deepcopy(model.state_dict())
    for _ in range(DEEPEST - 4):
        nested = {"run": nested}
    torch.save({"log": shared, "last": nested}, tmp_path / "file.pt")
    assert layer_angle_distance(tmp_path / "file.pt", model) == 0
    for _ in range(5000):
        nested = {"run": nested}
    with pytest.raises(ValueError, match=f"{DEEPEST}"):
        layer_angle_distance(nested, model)
