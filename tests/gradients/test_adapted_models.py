"""Language models as they are fine-tuned: checkpointed, quantized, and reloaded."""

import copy
import re

import peft
import pytest
import torch
import transformers

import gengap_fast as gf
from tests.oracles import assert_close

IDS = torch.randint(50, (5, 8), generator=torch.Generator().manual_seed(0))
DATA = {"input_ids": IDS, "labels": IDS}
_SHARED = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0}
CONFIGS = {
    "llama": lambda layers: transformers.LlamaConfig(
        hidden_size=32,
        intermediate_size=256,
        num_hidden_layers=layers,
        num_attention_heads=2,
        **_SHARED,
    ),
    # It hands its cache on by position.
    "gpt2": lambda layers: transformers.GPT2Config(n_embd=8, n_layer=layers, n_head=2, **_SHARED),
    # Its layers read their own training flag for dropout.
    "opt": lambda layers: transformers.OPTConfig(
        hidden_size=8,
        ffn_dim=8,
        num_hidden_layers=layers,
        num_attention_heads=2,
        dropout=0.5,
        **_SHARED,
    ),
}


def causal_model(name="llama", layers=2):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](layers))


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def checkpointed(model, **options):
    # Its older name is deprecated.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable(options)
    return model


def gram_by_loop(model):
    chosen = [p for p in model.eval().parameters() if p.requires_grad]
    losses = (model(input_ids=ids[None], labels=ids[None]).loss for ids in IDS)
    rows = [torch.cat([g.flatten() for g in torch.autograd.grad(x, chosen)]) for x in losses]
    return torch.stack(rows).double() @ torch.stack(rows).double().T


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_checkpointing_stays_on_and_changes_nothing(name, is_reentrant):
    model, runs = causal_model(name), []
    expected = gram_by_loop(model)
    norm = next(
        module for key, module in model.named_modules() if re.search(r"\.0\.\w*(norm|ln)", key)
    )
    norm.register_forward_pre_hook(lambda *_: runs.append(1))
    gf.gradient_gram(model, DATA)
    plain = len(runs)
    assert_close(
        gf.gradient_gram(checkpointed(model, use_reentrant=is_reentrant).train(), DATA),
        expected,
        1e-5,
    )
    assert len(runs) > 2 * plain
    assert model.config.use_cache
    assert all(module.training and "forward" not in vars(module) for module in model.modules())


def test_checkpointing_lets_a_longer_example_fit():
    model = with_lora(causal_model(layers=8))
    ids = torch.randint(50, (2, 200))
    data = {"input_ids": ids, "labels": ids}
    expected = gf.gradient_gram(model, data)
    with pytest.raises(ValueError, match="One example needs"):
        gf.gradient_gram(model, data, max_memory="10MB")
    assert_close(gf.gradient_gram(checkpointed(model), data, max_memory="10MB"), expected, 1e-5)


def test_influence_under_checkpointing():
    model = with_lora(causal_model())
    expected = gf.token_influence(model, DATA, DATA)
    assert_close(gf.token_influence(checkpointed(model), DATA, DATA), expected, 1e-4)


@pytest.mark.host_only("torchao's tensors know no other device")
def test_a_quantized_base_under_an_adapter(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = with_lora(causal_model())
    other = copy.deepcopy(model)
    next(m for k, m in other.named_modules() if k.endswith("base_layer")).weight.data *= 2
    for one in (model, other):
        quantize_(
            one, Int8WeightOnlyConfig(), lambda _, name: name.endswith(("base_layer", "up_proj"))
        )
    assert_close(gf.gradient_gram(model, DATA), gram_by_loop(model), 1e-5)
    scores = gf.influence_scores(model, DATA, DATA)
    assert_close(gf.token_influence(model, DATA, DATA).sum(2), scores, 1e-4)
    gf.build_index(model, DATA, tmp_path)
    assert_close(
        gf.load_index(tmp_path, model).top(DATA, 2, train=DATA).scores,
        scores.T.topk(2).values,
        1e-4,
    )
    with pytest.raises(ValueError, match=r"other weights.*base_layer"):
        gf.load_index(tmp_path, other)
    with pytest.raises(TypeError, match="quantized"):
        gf.gradient_gram(model, DATA, params="*")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False),
        peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"], use_dora=True),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=["lora", "dora with a head", "ia3", "prompt"],
)
def test_the_advice_for_a_frozen_adapter_chooses_it(config):
    model = peft.get_peft_model(causal_model(), config)
    expected = gram_by_loop(model)
    with pytest.raises(ValueError, match="Choose its adapter") as caught:
        gf.gradient_gram(model.requires_grad_(False), DATA)
    patterns = re.findall(r"'(\*\w+\*)'", str(caught.value))
    assert_close(gf.gradient_gram(model, DATA, params=patterns), expected, 1e-5)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("batch_size", [None, 1])
def test_doras_magnitudes_have_a_fast_rule(batch_size):
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", use_dora=True, init_lora_weights=False
    )
    model = peft.get_peft_model(causal_model(), config)
    assert_close(gf.gradient_gram(model, DATA, batch_size=batch_size), gram_by_loop(model), 1e-5)
