"""Distances under peft, against what peft itself merges."""

import copy
import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from peft import LoraConfig
from torch import nn

from benchmarks.timing import with_peak_memory
from gengap_fast import layer_angle_distance, layer_geometry, pairwise_angle_distance, zeta
from gengap_fast.cli.main import main
from tests import zoo
from tests.oracles import layer_distance

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")


def layers():
    return zoo.Net(
        None,
        embed=nn.Embedding(9, 6),
        conv=nn.Conv2d(2, 4, 3),
        wide=nn.Linear(6, 8),
        square=nn.Linear(8, 8),
        attention=nn.MultiheadAttention(8, 2),
        head=nn.Linear(8, 3),
    ).double()


def gpt2():
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "vocab_size": 11, "n_positions": 5}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).double()


def experts(is_transposed=False, up=(3, 10, 4), down=(3, 4, 5)):
    stack = nn.Module()
    stack.up, stack.down = nn.Parameter(torch.randn(up)), nn.Parameter(torch.randn(down))
    stack.is_transposed = is_transposed
    return zoo.Net(None, experts=stack, head=nn.Linear(4, 3)).double()


def lora(*targets, **options):
    return LoraConfig(**{"r": 2, "lora_alpha": 6, **options}, target_modules=list(targets))


def adapted(base, config):
    model = peft.get_peft_model(copy.deepcopy(base), config)
    return moved(model.to(next(base.parameters()).dtype))


def moved(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload()


def assert_geometry(found, a, b):
    """`a` and `b` are plain modules."""
    pairs = {n: (p, b.get_parameter(n)) for n, p in a.named_parameters() if p.ndim > 1}
    names = [name.removeprefix("base_model.model.") for name in found.names]
    assert sorted(names) == sorted(pairs)
    expected = [layer_distance(*pairs[name]) for name in names]
    assert found.distance.tolist() == pytest.approx(expected, rel=1e-6, abs=1e-9)
    norms = [pairs[name][1].norm().item() for name in names]
    assert found.norm_b.tolist() == pytest.approx(norms, rel=1e-6)


SAVED = {
    "linear": (layers, lora("wide", "square")),
    "rsLoRA": (layers, lora("wide", use_rslora=True)),
    "patterns": (
        layers,
        lora("wide", "square", rank_pattern={"wide": 3}, alpha_pattern={"square": 1}),
    ),
    "convolution and embedding": (layers, lora("conv", "embed")),
    "attention": (layers, lora("attention", alpha_pattern={"attention": 1})),
    "trainable tokens": (layers, lora("wide", trainable_token_indices={"embed": [4, 1]})),
    "parameters": (layers, lora(target_parameters=["wide.weight", "attention.in_proj_weight"])),
    "experts": (
        experts,
        lora(target_parameters=["up", "down"], rank_pattern={"up": 3}, alpha_pattern={"down": 1}),
    ),
    "one of the experts' weights": (experts, lora(target_parameters=["down"], use_rslora=True)),
    "transposed experts": (lambda: experts(True), lora(target_parameters=["up", "down"])),
    "saved head and embedding": (layers, lora("wide", modules_to_save=["head", "embed"])),
    "DoRA": (layers, lora("wide", "square", "conv", use_dora=True)),
    "with biases": (layers, lora("wide", bias="all", lora_bias=True)),
    "fan_in_fan_out": (gpt2, lora("c_attn", "c_proj", fan_in_fan_out=True)),
    "DoRA, fan_in_fan_out": (gpt2, lora("c_attn", "c_proj", fan_in_fan_out=True, use_dora=True)),
}
ONLY_AS_MODULES = {
    "IA3": peft.IA3Config(target_modules=["wide", "square"], feedforward_modules=["wide"]),
    "LoHa": peft.LoHaConfig(r=2, target_modules=["wide", "conv"]),
    "LoKr": peft.LoKrConfig(r=2, target_modules=["square"]),
    "OFT": peft.OFTConfig(oft_block_size=4, target_modules=["square"]),
    "AdaLoRA": peft.AdaLoraConfig(init_r=2, target_modules=["wide"], total_step=9),
}


@pytest.mark.parametrize("kind", SAVED)
def test_lora_equals_the_merged_model_in_every_form(tmp_path, kind):
    build, config = SAVED[kind]
    model = adapted(base := build(), config)
    plain, before = merged(model), copy.deepcopy(model.state_dict())
    model.save_pretrained(folder := tmp_path / "adapter")
    torch.save(base.state_dict(), file := tmp_path / "base.pt")
    for first in (base, base.state_dict(), file):
        for second in (model, folder, folder / "adapter_model.safetensors"):
            assert_geometry(layer_geometry(first, second), base, plain)
    assert layer_angle_distance(model, plain) < 1e-9
    assert layer_angle_distance(folder, model) < 1e-9
    # A state dict has no scaling, and borrows the module's.
    later = moved(copy.deepcopy(model))
    assert_geometry(layer_geometry(later, model.state_dict()), merged(later), plain)
    for state in (model.state_dict(), peft.get_peft_model_state_dict(model)):
        assert layer_angle_distance(model, state) < 1e-9
    assert layer_angle_distance(folder, model.state_dict()) < 1e-9
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ONLY_AS_MODULES)
def test_other_kinds_merge_as_modules_and_their_folders_are_refused_by_name(tmp_path, kind):
    model = adapted(base := layers(), config := ONLY_AS_MODULES[kind])
    assert_geometry(layer_geometry(base, model), base, merged(model))
    model.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match=rf"kind of adapter \({config.peft_type.value}"):
        layer_angle_distance(base, tmp_path)


def test_a_learned_prompt_is_refused_by_name():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(TypeError, match="PROMPT_TUNING"):
        layer_angle_distance(base := gpt2(), adapted(base, config))


def test_factors_that_give_one_product_are_one_network():
    model = adapted(layers(), lora("wide"))
    other, mixing = copy.deepcopy(model), torch.randn(2, 2, dtype=torch.float64)
    a, b = (getattr(other.wide, name).default.weight for name in ("lora_A", "lora_B"))
    a.data, b.data = mixing @ a.data, b.data @ mixing.inverse()
    assert layer_angle_distance(model, other) < 1e-12
    factors = layer_geometry(model, other, layers="*lora_*")
    expected = [layer_distance(p, other.get_parameter(n)) for n, p in trained(model)]
    assert factors.distance.tolist() == pytest.approx(expected)
    assert min(expected) > 0.1


def trained(model):
    return [(name, p) for name, p in model.named_parameters() if p.requires_grad]


def test_it_follows_what_the_module_uses_now():
    model = adapted(base := layers(), lora("wide", modules_to_save=["head"]))
    with model.disable_adapter():
        assert layer_angle_distance(base, model) == 0
    first = merged(model)
    model.merge_adapter()
    assert_geometry(layer_geometry(base, model), base, first)
    model.unmerge_adapter()
    model.add_adapter("other", lora("wide", "square", r=1))
    model.set_adapter("other")
    moved(model.double())
    assert_geometry(layer_geometry(base, model), base, merged(model))

    model = adapted(base, lora("wide"))
    model.add_adapter("other", lora("wide", "square", r=1))
    model.base_model.set_adapter(["default", "other"])
    assert_geometry(layer_geometry(base, moved(model.double())), base, merged(model))


def test_what_cannot_be_known_is_refused(tmp_path):
    model = adapted(base := layers(), lora("wide"))
    with pytest.raises(TypeError, match="scaling a state dict does not hold"):
        layer_angle_distance(base, model.state_dict())
    model.save_pretrained(tmp_path)
    other = layers()
    other.wide = nn.Linear(5, 8)
    with pytest.raises(TypeError, match="base that it was trained on"):
        layer_angle_distance(other, tmp_path)
    with pytest.raises(TypeError, match="differs between"):
        pairwise_angle_distance([base, layers(), tmp_path])
    pissa = adapted(base.float(), lora("wide", init_lora_weights="pissa"))
    pissa.save_pretrained(tmp_path)
    with pytest.raises(TypeError, match="'pissa', which changes the base"):
        layer_angle_distance(base, tmp_path)
    assert layer_angle_distance(pissa, tmp_path) == 0
    model.save_pretrained(tmp_path / "plain")
    for sides in ((model, tmp_path), (pissa, tmp_path / "plain")):
        with pytest.raises(TypeError, match="'pissa', which changes the base"):
            layer_angle_distance(*sides)


@pytest.mark.parametrize(
    "config",
    [lora("c_attn", modules_to_save=["wte", "lm_head"]), lora("c_attn", "lm_head")],
    ids=["saved", "adapted"],
)
def test_an_adapter_that_trains_a_head_which_the_bases_file_leaves_out(tmp_path, config):
    model = adapted(base := gpt2(), config)
    base.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    found = layer_angle_distance(tmp_path / "base", tmp_path / "adapter")
    assert found.item() == pytest.approx(layer_angle_distance(base, model).item())


def test_trainable_tokens_keep_a_head_tied():
    config = lora("c_attn", trainable_token_indices=[1, 2])
    models = [adapted(gpt2(), config) for _ in range(2)]
    assert_geometry(layer_geometry(*models), *map(merged, models))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).double()


TIED = {
    "factors": lora("embed_tokens", ensure_weight_tying=True),
    "copies": lora("q_proj", modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "tokens": lora("q_proj", trainable_token_indices=[3, 1]),
}


@pytest.mark.parametrize("with_embeddings", [False, True])
@pytest.mark.parametrize("kind", TIED)
def test_a_tied_weight_with_a_tied_adapter_counts_once(tmp_path, kind, with_embeddings):
    (base := llama()).save_pretrained(base_folder := tmp_path / "base")
    base.name_or_path, sides, weights = str(base_folder), [], []
    for name in "ab":
        model = adapted(base, TIED[kind])
        model.save_pretrained(tmp_path / name, save_embedding_layers=with_embeddings)
        sides.append((model, tmp_path / name))
        # peft's merge would add tied factors twice, so these are the weights as the model runs.
        query = model.model.model.layers[0].self_attn.q_proj
        outputs = model.get_input_embeddings()(torch.arange(11)), query(torch.eye(8).double()).T
        weights.append([output.detach() for output in outputs])
    start = base.lm_head.weight, base.model.layers[0].self_attn.q_proj.weight
    apart, moved_by = (sum(map(layer_distance, weights[0], to)) for to in (weights[1], start))
    for first in sides[0]:
        for second in (*sides[1], base, base.state_dict(), base_folder):
            expected = apart if any(second is side for side in sides[1]) else moved_by
            assert layer_angle_distance(first, second).item() == pytest.approx(expected)
    for state in (model.state_dict(), peft.get_peft_model_state_dict(model)):
        assert layer_angle_distance(model, state) == 0


def test_what_only_the_bases_module_shows_is_asked_for(tmp_path):
    def refused_then_right(base, models, message):
        safetensors.torch.save_model(base, file := tmp_path / "base.safetensors")
        if hasattr(base, "save_pretrained"):
            base.save_pretrained(file := tmp_path / "base")
        folders = [tmp_path / str(index) for index in range(len(models))]
        for model, folder in zip(models, folders, strict=True):
            model.save_pretrained(folder)
        with pytest.raises(ValueError, match=f"{message}.* Pass the base as a module"):
            pairwise_angle_distance([file, *folders])
        expected = pairwise_angle_distance([base, *models])
        torch.testing.assert_close(pairwise_angle_distance([base, *folders]), expected)

    config = lora(target_parameters=["up", "down"])
    for base, message in (
        (experts(up=(3, 4, 5)), "their order"),
        (experts(up=(3, 4, 4), down=(3, 5, 5)), "their axes"),
        (experts(True, up=(3, 4, 4), down=(3, 5, 5)), "their axes"),
    ):
        refused_then_right(base, [adapted(base, config)], message)
    configs = TIED["tokens"], lora("embed_tokens")
    refused_then_right(base := llama(), [adapted(base, c) for c in configs], "a head is tied")


def test_a_state_dict_takes_the_axes_that_its_folders_base_shows(tmp_path):
    model = adapted(gpt2(), lora("c_proj", "lm_head"))
    model.save_pretrained(tmp_path)
    assert layer_angle_distance(model.state_dict(), tmp_path) == 0


def test_a_state_dict_with_no_name_does_not_guess_among_adapters():
    model = adapted(layers(), lora("wide"))
    model.add_adapter("other", lora("wide", lora_alpha=1))
    with pytest.raises(ValueError, match="with that adapter and no other"):
        layer_angle_distance(model, peft.get_peft_model_state_dict(model, adapter_name="other"))
    assert layer_angle_distance(model, model.state_dict()) == 0


def test_an_idle_adapter_on_experts_is_no_layer():
    model = adapted(base := experts(), lora(target_parameters=["up", "down"]))
    model.add_adapter("other", lora(target_parameters=["up", "down"]))
    assert_geometry(layer_geometry(base, model), base, merged(model))
    assert layer_angle_distance(model, model.state_dict()) == 0


def test_a_base_that_another_adapter_has_changed_is_not_lent(tmp_path):
    adapted(base := layers(), lora("square")).save_pretrained(tmp_path)
    other = adapted(base, lora("wide", bias="all"))
    with pytest.raises(ValueError, match="trained the biases"):
        layer_angle_distance(other, tmp_path, layers="*")
    expected = layer_angle_distance(other, tmp_path).item()
    other.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        layer_angle_distance(other, tmp_path)
    other.unmerge_adapter()
    assert layer_angle_distance(other, tmp_path).item() == pytest.approx(expected)


def test_lora_on_a_grouped_convolution_is_refused_by_its_cause(tmp_path):
    base = zoo.Net(None, conv=nn.Conv2d(4, 4, 3, groups=2), wide=nn.Linear(3, 4)).double()
    (model := adapted(base, lora("conv", "wide"))).save_pretrained(tmp_path)
    expected = layer_angle_distance(base, model, layers="wide.weight")
    for side in (model, tmp_path):
        with pytest.raises(ValueError, match="grouped convolution"):
            layer_angle_distance(base, side)
        assert layer_angle_distance(base, side, layers="wide.weight") == expected > 0
    assert layer_angle_distance(model, tmp_path, layers="*lora_*") == 0


def test_a_lora_bias_on_a_layer_with_none_does_not_stop_its_folder(tmp_path):
    (model := adapted(base := llama(), lora("q_proj", lora_bias=True))).save_pretrained(tmp_path)
    assert layer_angle_distance(base, tmp_path) == layer_angle_distance(base, model) > 0


def test_an_adapter_with_a_name_pairs_with_what_it_saves(tmp_path):
    model = moved(
        peft.get_peft_model(layers(), lora("wide", "embed"), adapter_name="task").double()
    )
    model.save_pretrained(tmp_path)
    for saved in (tmp_path / "task", peft.get_peft_model_state_dict(model, adapter_name="task")):
        assert layer_angle_distance(model, saved) == 0
        assert layer_geometry(model, saved, layers="*lora_*").distance.tolist() == [0] * 4
    with pytest.raises(ValueError, match="folders 'task'"):
        layer_angle_distance(model, tmp_path)


def test_the_command_takes_an_adapters_folder(tmp_path, capsys):
    model = adapted(base := gpt2(), SAVED["fan_in_fan_out"][1])
    base.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    assert main(["distance", str(tmp_path / "base"), str(tmp_path / "adapter"), "--json"]) == 0
    expected = layer_angle_distance(base, merged(model)).item()
    assert json.loads(capsys.readouterr().out)["distance"] == pytest.approx(expected)


def test_a_frozen_quantized_base_stops_the_distance_and_not_zeta():
    model = adapted(layers(), lora("wide"))
    packed = torch.ones(24, 1, dtype=torch.uint8)
    model.wide.base_layer.weight = nn.Parameter(packed, requires_grad=False)
    for _, parameter in trained(model):
        parameter.grad = 3 * parameter.detach()
    assert zeta(model).item() == pytest.approx(6)
    assert layer_angle_distance(model, model, layers="*lora_*") == 0
    with pytest.raises(TypeError, match="quantized"):
        layer_angle_distance(model, model)


@pytest.mark.pretrained
def test_distilgpt2_with_lora_in_less_memory_than_three_layers(tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config = lora("c_attn", "c_proj", "c_fc", r=8, lora_alpha=32, fan_in_fan_out=True)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    optimizer, ids = torch.optim.Adam(model.parameters(), 1e-3), torch.randint(5000, (2, 16))
    for _ in range(3):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    base.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter")
    geometry = layer_geometry(base, merged(model))
    expected = dict(zip(geometry.names, geometry.distance.tolist(), strict=True))
    assert geometry.distance.count_nonzero() == 24
    for sides in ((base, model), (tmp_path / "base", tmp_path / "adapter")):
        added, found = with_peak_memory(lambda s=sides: layer_geometry(*s), torch.device("cpu"))
        distances = dict(zip(found.names, found.distance.tolist(), strict=True))
        assert distances == pytest.approx(expected, rel=1e-5)
        # Its largest blocks, and not its embedding, which is 16 times as large.
        assert added is None or added < 3 * 4 * 768 * 3072
    shutil.rmtree(tmp_path / "base")
