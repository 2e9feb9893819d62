"""Adapters that are compared with no base beside them."""

import json
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from huggingface_hub import try_to_load_from_cache

from gengap_fast import layer_angle_distance, layer_geometry, pairwise_angle_distance
from gengap_fast.cli.main import main
from tests.oracles import layer_distance
from tests.weights.test_adapters import (
    adapted,
    assert_geometry,
    gpt2,
    layers,
    lora,
    merged,
    trained,
)

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")

CONFIGS = lora("wide"), lora("wide", "square", r=3, use_dora=True, modules_to_save=["head"])


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for name in ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))


def saved_base(folder):
    folder.mkdir(parents=True)
    safetensors.torch.save_model(base := layers(), folder / "model.safetensors")
    return base


def saved_adapter(base, config, folder, name, **entries):
    (model := adapted(base, config)).save_pretrained(folder)
    file = folder / "adapter_config.json"
    entries["base_model_name_or_path"] = name and str(name)
    file.write_text(json.dumps(json.loads(file.read_text()) | entries))
    return model


def pair(base, folder, name, configs=CONFIGS, **entries):
    folders = folder / "a", folder / "b"
    saving = zip(configs, folders, strict=True)
    return [saved_adapter(base, *own, name, **entries) for own in saving], folders


def test_every_call_takes_the_folder_that_the_configuration_names(tmp_path, capsys):
    base = saved_base(tmp_path / "base")
    models, folders = pair(base, tmp_path, tmp_path / "base")
    plain = list(map(merged, models))
    assert_geometry(found := layer_geometry(*folders), *plain)
    assert list(found.names) == sorted(found.names)
    expected = layer_angle_distance(*plain).item()
    assert layer_angle_distance(*folders).item() == pytest.approx(expected)
    torch.testing.assert_close(pairwise_angle_distance(folders), pairwise_angle_distance(plain))
    assert main(["distance", *map(str, folders), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["distance"] == pytest.approx(expected)
    assert layer_angle_distance(folders[0], peft.get_peft_model_state_dict(models[0])) == 0


def test_a_base_that_was_saved_without_its_head_and_prefix(tmp_path):
    (base := gpt2()).transformer.save_pretrained(tmp_path / "base")
    configs = [lora("c_attn", "c_proj", fan_in_fan_out=True)] * 2
    models, folders = pair(base, tmp_path, tmp_path / "base", configs)
    for choice in (None, "*lora_*", "*.c_attn.weight"):
        expected = layer_angle_distance(*models, layers=choice).item()
        assert layer_angle_distance(*folders, layers=choice).item() == pytest.approx(expected)


def test_each_adapter_takes_its_own_base(tmp_path):
    models = [
        saved_adapter(saved_base(home), config, home.with_suffix(".adapter"), home)
        for home, config in zip((tmp_path / "a", tmp_path / "b"), CONFIGS, strict=True)
    ]
    found = layer_geometry(tmp_path / "a.adapter", tmp_path / "b.adapter")
    assert_geometry(found, *map(merged, models))


@pytest.mark.parametrize(
    ("variable", "below", "revision"),
    [
        ("XDG_CACHE_HOME", "huggingface/hub", None),
        ("HF_HOME", "hub", "v2"),
        ("HF_HUB_CACHE", "", "2" * 40),
    ],
)
def test_a_base_in_the_hugging_face_cache(tmp_path, monkeypatch, variable, below, revision):
    monkeypatch.setenv(variable, str(tmp_path / "home"))
    model = (cache := tmp_path / "home" / below) / "models--lab--net"
    (model / "refs").mkdir(parents=True)
    bases = {}
    for branch, commit in (("main", "1" * 40), ("v2", "2" * 40)):
        (model / "refs" / branch).write_text(commit)
        bases[commit] = saved_base(model / "snapshots" / commit)
    file = try_to_load_from_cache("lab/net", "model.safetensors", cache, revision)
    models, folders = pair(bases[Path(file).parent.name], tmp_path, "lab/net", revision=revision)
    assert_geometry(layer_geometry(*folders), *map(merged, models))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (None, "names none"),
        ("lab/net", "names 'lab/net', which is neither a folder nor in the Hugging Face cache"),
        ("empty", "holds no file"),
        ("a", "is an adapter too"),
    ],
)
def test_with_no_base_on_disk_only_the_factors_are_compared(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    models, folders = pair(base := layers(), tmp_path, name, CONFIGS[:1] * 2)
    for choice in (None, "*", "*wide.weight", lambda _, weight: weight.ndim > 1):
        with pytest.raises(ValueError, match=f"needs its base.*{cause}"):
            layer_angle_distance(*folders, layers=choice)
    factors = [layer_distance(p, models[1].get_parameter(n)) for n, p in trained(models[0])]
    assert layer_geometry(*folders, layers="*lora_*").distance.tolist() == pytest.approx(factors)
    expected = layer_angle_distance(*map(merged, models)).item()
    assert pairwise_angle_distance([base, *folders])[1, 2].item() == pytest.approx(expected)


@pytest.mark.parametrize("config", [lora("wide"), lora("embed")], ids=["linear", "embedding"])
def test_two_state_dicts_name_no_base(config):
    states = [peft.get_peft_model_state_dict(adapted(layers(), config)) for _ in range(2)]
    with pytest.raises(ValueError, match="is a state dict, which names none"):
        layer_angle_distance(*states)
    expected = sum(layer_distance(states[0][name], states[1][name]) for name in states[0])
    assert layer_angle_distance(*states, layers="*lora_*").item() == pytest.approx(expected)


def test_a_configuration_with_an_upper_case_suffix(tmp_path):
    model = saved_adapter(base := layers(), CONFIGS[0], tmp_path, None)
    for file in tmp_path.glob("adapter_*"):
        file.rename(file.with_suffix(file.suffix.upper()))
    assert_geometry(layer_geometry(base, tmp_path), base, merged(model))
