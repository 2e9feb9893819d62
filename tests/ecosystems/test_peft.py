"""peft's conventions, against peft itself."""

import peft
import pytest
import transformers

from gengap_fast.ecosystems.peft import plain_name, plain_names

pytestmark = pytest.mark.filterwarnings("ignore:::peft.*")

Llama = transformers.LlamaForCausalLM
CONFIGS = {
    "LoRA": lambda: peft.LoraConfig(r=2, target_modules=["q_proj", "embed_tokens"]),
    "DoRA and a head": lambda: peft.LoraConfig(r=2, use_dora=True, modules_to_save=["lm_head"]),
    "tokens": lambda: peft.LoraConfig(r=2, trainable_token_indices=[1, 3]),
    "IA3": peft.IA3Config,
}


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return Llama(transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=12))


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_tensor_has_one_plain_name_however_its_adapter_is_loaded(tmp_path, kind):
    llama().save_pretrained(base := tmp_path / "base")
    made = peft.get_peft_model(Llama.from_pretrained(base), CONFIGS[kind]())
    made.save_pretrained(folder := tmp_path / "adapter")
    named = peft.PeftModel.from_pretrained(Llama.from_pretrained(base), folder, adapter_name="x")
    (added := Llama.from_pretrained(base)).load_adapter(str(folder), adapter_name="other")
    expected = list(map(plain_name, made.state_dict()))
    assert len(set(expected)) == len(expected)
    for model in (named, added, Llama.from_pretrained(folder)):
        assert list(map(plain_name, model.state_dict())) == expected


def test_plain_names_keep_two_adapters_apart_and_leave_a_plain_model_alone():
    names = list((model := llama()).state_dict())
    assert plain_names(names) == dict(zip(names, names, strict=True))
    model = peft.get_peft_model(model, CONFIGS["LoRA"]())
    model.add_adapter("second", CONFIGS["LoRA"]())
    names = plain_names(model.state_dict())
    assert list(names.values()) == [name.removeprefix("base_model.model.") for name in names]
