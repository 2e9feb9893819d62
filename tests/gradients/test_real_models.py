"""Real architectures, small and with random weights, against the loop."""

import pytest
import torch
import transformers as hf
from torch import nn

from gengap_fast import fallback_parameters, gradient_gram
from gengap_fast.gradients.capture import capture
from tests import zoo
from tests.gradients.exactness import assert_exact, assert_matches, own_loss_gradients
from tests.oracles import assert_close, gram_of, loop_gradients

VOCABULARY = 300
SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
TEXT = {**SMALL, "vocab_size": VOCABULARY, "max_position_embeddings": 16}


def shaken(model):
    """Zeros and ones, as gains and adapters start, would hide a wrong rule."""
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.double()


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 16}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=VOCABULARY, **sizes, bos_token_id=0, eos_token_id=0)
    )


def llama():
    config = hf.LlamaConfig(**TEXT, num_key_value_heads=1, tie_word_embeddings=True)
    return hf.LlamaForCausalLM(config)


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")
    return get_peft_model(llama(), config)


def checkpointed_gpt2():
    model = gpt2()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    return hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=VOCABULARY, **sizes, decoder_start_token_id=0)
    )


def bert_classifier(**options):
    return lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT, **options))


def token_labels(ids, mask):
    return ids.masked_fill(mask == 0, -100)


TEXT_MODELS = {
    "GPT-2": (gpt2, token_labels),
    "GPT-2, checkpointed": (checkpointed_gpt2, token_labels),
    "Llama": (llama, token_labels),
    "LoRA": (lora, token_labels),
    "T5": (t5, token_labels),
    "BERT, masked": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), token_labels),
    "BERT, classes": (bert_classifier(num_labels=3), lambda ids, _: ids[:, 0] % 3),
    "BERT, regression": (bert_classifier(num_labels=1), lambda ids, _: ids[:, 0].double() / 99),
    "BERT, several labels": (bert_classifier(num_labels=2), lambda ids, _: ids[:, :2].double() % 2),
}


def next_token_loss(output, labels):
    return nn.functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])


def padded_text(count, length, labels):
    ids = torch.randint(1, 12, (count, length)) ** 2
    mask = (torch.arange(length) < torch.randint(2, length + 1, (count, 1))).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": labels(ids, mask)}


@pytest.mark.parametrize("name", TEXT_MODELS)
@pytest.mark.usefixtures("no_fallback")
def test_text_models_with_padding_and_their_own_loss(name, monkeypatch):
    build, labels = TEXT_MODELS[name]
    model = shaken(build())
    # A batch as large as it is long, another length, and a last batch of one.
    batches = [padded_text(4, 4, labels), padded_text(2, 6, labels), padded_text(1, 3, labels)]
    expected = own_loss_gradients(model, batches)
    sizes, trace = [], capture.Capture.trace
    monkeypatch.setattr(
        capture.Capture,
        "trace",
        lambda c, b, objective: sizes.append(len(b)) or trace(c, b, objective),
    )
    # They compute their loss, and some their norms, in float32.
    assert_matches(model.train(), batches, expected, 2e-5)
    assert max(sizes) == 4
    whole = gram_of(expected)
    assert_close(gradient_gram(model, batches[:1], batches[1:]), whole[:4, 4:], 2e-5)
    assert_close(gradient_gram(model, batches, batch_size=1, max_memory="500kB"), whole, 2e-5)


def vit():
    config = hf.ViTConfig(**SMALL, image_size=8, patch_size=4, num_labels=3)
    return zoo.Net(lambda net, x: net.vit(x).logits, vit=hf.ViTForImageClassification(config))


def from_timm(name, **options):
    import timm

    return lambda: timm.create_model(name, num_classes=3, **options)


def transformer_encoder(**options):
    def forward(net, x):
        padding = (x[..., 0] > 0.5) & (torch.arange(x.shape[1], device=x.device) > 0)
        x = x if options.get("batch_first") else x.transpose(0, 1)
        encoded = net.encoder(x, src_key_padding_mask=padding)
        return net.head(encoded.mean(1 if options.get("batch_first") else 0))

    layer = nn.TransformerEncoderLayer(4, 2, 8, **options)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=options == {"batch_first": True})
    return lambda: zoo.Net(forward, encoder=encoder, head=nn.Linear(4, 3))


MODELS = {
    "ViT": (vit, (3, 8, 8)),
    "timm's ViT": (
        from_timm("vit_tiny_patch16_224", img_size=32, embed_dim=6, depth=1),
        (3, 32, 32),
    ),
    "Swin": (
        from_timm(
            "swin_tiny_patch4_window7_224",
            img_size=16,
            embed_dim=4,
            depths=(2,),
            num_heads=(2,),
            window_size=2,
        ),
        (3, 16, 16),
    ),
    "ConvNeXt": (from_timm("convnext_tiny", depths=(1, 1, 1, 1), dims=(4, 4, 4, 4)), (3, 32, 32)),
    "TransformerEncoder": (transformer_encoder(batch_first=True), (5, 4)),
    "TransformerEncoder, time first": (transformer_encoder(norm_first=True), (5, 4)),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("no_fallback")
def test_vision_and_sequence_models(name):
    build, shape = MODELS[name]
    assert_exact(shaken(build()), *zoo.labelled(5, *shape), tolerance=1e-9)


@pytest.mark.usefixtures("no_fallback")
def test_mobilenet_v2():
    from torchvision.models import mobilenet_v2

    blocks = [[1, 16, 1, 1], [6, 24, 2, 2], [6, 32, 1, 2]]
    model = mobilenet_v2(num_classes=3, width_mult=0.25, inverted_residual_setting=blocks)
    assert_exact(zoo.with_statistics(model).double(), *zoo.labelled(4, 3, 16, 16), tolerance=1e-9)


def test_only_a_bilinear_layers_own_weights_take_the_fallback_and_the_reason_shows():
    model = zoo.Net(
        lambda net, x: net.head(net.pair(*net.table(x).unbind(1))),
        table=nn.Embedding(9, 4),
        pair=nn.Bilinear(4, 4, 6),
        head=nn.Linear(6, 3),
    ).double()
    x, y = torch.randint(9, (5, 2)), torch.arange(5) % 3
    assert_exact(model, x, y)
    reasons = fallback_parameters(model, (x, y))
    assert list(reasons) == ["pair.weight", "pair.bias"]
    assert all("a call of bilinear" in reason for reason in reasons.values())


def test_a_language_model_in_bfloat16_runs_in_batches(monkeypatch):
    model, batch = gpt2().bfloat16(), padded_text(6, 5, token_labels)
    sizes = []
    model.register_forward_hook(lambda module, args, out: sizes.append(len(out.logits)))
    gram = gradient_gram(model, batch)
    assert max(sizes) == 6
    assert_close(gram, gram_of(own_loss_gradients(model.double(), [batch])), 0.03)


def test_a_transformers_rows_are_traced_to_their_examples_once(monkeypatch):
    counts, find = [], capture.find_layouts
    monkeypatch.setattr(
        capture, "find_layouts", lambda n, *rest: counts.append(n) or find(n, *rest)
    )
    for build in (gpt2, llama, lora):
        ids = torch.randint(VOCABULARY, (16, 5))
        gradient_gram(shaken(build()), {"input_ids": ids, "labels": ids}, batch_size=4)
    # A first position's query has no gradient but for rounding, so it may show up only later.
    assert counts in ([2, 2, 2], [2, 2, 2, 4], [2, 2, 4, 2], [2, 2, 4, 2, 4])


def resnet18():
    from torchvision.models import resnet18

    return zoo.with_statistics(resnet18(num_classes=3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["ResNet-18", "ViT", "BERT, classes", "GPT-2", "Llama", "LoRA"])
def test_rounding_sends_nothing_to_the_fallback(name, dtype):
    if name in TEXT_MODELS:
        build, labels = TEXT_MODELS[name]
        model, data = shaken(build()), padded_text(20, 9, labels)
    elif name == "ViT":
        model, data = shaken(vit()), zoo.labelled(20, 3, 8, 8)
    else:
        model, data = resnet18(), zoo.labelled(4, 3, 32, 32)
    assert fallback_parameters(model.to(dtype), data) == {}


@pytest.mark.pretrained
@pytest.mark.usefixtures("no_fallback")
def test_pretrained_distilgpt2():
    from tests.weights.test_files import hub_folder

    model = hf.AutoModelForCausalLM.from_pretrained(hub_folder("distilbert/distilgpt2"))
    batch = padded_text(3, 6, token_labels)
    inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
    expected = loop_gradients(model, inputs, batch["labels"], next_token_loss)
    assert_close(gradient_gram(model, batch), gram_of(expected), 1e-4)
    for name in ("transformer.wte.weight", "transformer.wpe.weight", "transformer.h.2.ln_1.weight"):
        rows = expected[name]
        assert_close(gradient_gram(model, batch, params=name), rows @ rows.T, 1e-4)


@pytest.mark.pretrained
@pytest.mark.usefixtures("no_fallback")
def test_pretrained_resnet18():
    import timm

    model, data = timm.create_model("resnet18.a1_in1k", pretrained=True), zoo.labelled(3, 3, 64, 64)
    assert_close(gradient_gram(model, data), gram_of(loop_gradients(model, *data)), 1e-4)
