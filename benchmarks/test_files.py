"""Distances between checkpoints of GPT-2 small, against loading them and looping in torch."""

import copy
import functools
import shutil

import pytest
import safetensors.torch
import torch

from benchmarks import plain_torch, workloads
from gengap_fast import layer_angle_distance

FORMATS = {
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "torch.save": (torch.save, functools.partial(torch.load, mmap=True)),
}


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


def read_through(paths):
    """The floor: the files' bytes, from the system's cache."""
    chunk = bytearray(1 << 20)
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(chunk):
                pass


def race(board, name, ours, plain, paths):
    passes = [lambda: read_through(paths)]
    board.race(name, ours, plain=[plain], tolerances=(1e-9, 1e-2), rounds=3, floor=0, passes=passes)


@pytest.mark.parametrize("kind", FORMATS)
def test_two_files(board, folder, kind):
    torch.manual_seed(0)
    (save, load), paths = FORMATS[kind], [folder / "a", folder / "b"]
    weights = {name: p.detach() for name, p in workloads.gpt2().named_parameters()}
    for path in paths:
        save({name: w + 1e-3 * torch.randn_like(w) for name, w in weights.items()}, path)

    def plain():
        return plain_torch.distance(*([w for w in load(p).values() if w.ndim > 1] for p in paths))

    race(board, f"GPT-2 distance, {kind}", lambda: layer_angle_distance(*paths), plain, paths)


def test_a_base_and_an_adapters_folder(board, folder):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    base, paths = workloads.gpt2(), [folder / "base", folder / "adapter"]
    base.save_pretrained(paths[0])
    options = {"fan_in_fan_out": True, "init_lora_weights": False}
    config = peft.LoraConfig(r=8, target_modules=["c_attn", "c_proj", "c_fc"], **options)
    peft.get_peft_model(copy.deepcopy(base), config).save_pretrained(paths[1])

    def plain():
        a, b = (type(base).from_pretrained(paths[0]) for _ in range(2))
        b = peft.PeftModel.from_pretrained(b, paths[1]).merge_and_unload()
        return plain_torch.distance(a, b)

    files = list(folder.rglob("*.safetensors"))
    race(board, "GPT-2 distance, LoRA folder", lambda: layer_angle_distance(*paths), plain, files)
