"""A model of transformers runs as under its Trainer."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch import nn

from gengap_fast import gradient_gram, kernelized_similarity, retrain, self_influence, twin_runs
from tests.oracles import assert_close

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SEQ2SEQ = {"vocab_size": 20, "d_model": 8, "dropout": 0, "init_std": 0.3} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 8))
}


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=20, initializer_range=0.3, **SIZES))


def bart():
    return tf.BartForConditionalGeneration(tf.BartConfig(max_position_embeddings=8, **SEQ2SEQ))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = tf.T5Config(vocab_size=20, decoder_start_token_id=0, dropout_rate=0, **sizes)
    return tf.T5ForConditionalGeneration(config)


def adapted_bart():
    config = peft.LoraConfig(r=2, task_type="SEQ_2_SEQ_LM", init_lora_weights=False)
    return peft.get_peft_model(bart(), config)


def texts():
    ids = torch.randint(3, 20, (4, 6))
    labels = ids.masked_fill(torch.arange(6) < torch.tensor([[1], [2], [3], [1]]), -100)
    return {"input_ids": ids, "labels": labels}


def packed():
    data, positions = texts(), torch.arange(3).repeat(4, 2)
    return data | {
        "labels": data["labels"].masked_fill(positions == 0, -100),
        "position_ids": positions,
    }


def translations():
    labels = torch.randint(3, 20, (4, 6))
    labels[torch.arange(6) > torch.tensor([[5], [2], [3], [1]])] = -100
    return {"input_ids": torch.randint(3, 20, (4, 6)), "labels": labels}


def smoothed(logits, labels):
    return F.cross_entropy(logits.mT, labels, label_smoothing=0.1)


def shifted(logits, labels):
    return smoothed(logits[:, :-1], labels[:, 1:])


def rows(data):
    return [{key: column[k, None] for key, column in data.items()} for k in range(4)]


def gram_of(model, losses):
    own = [p for p in model.parameters() if p.requires_grad]
    parts = (torch.autograd.grad(loss, own, materialize_grads=True) for loss in losses)
    flat = torch.stack([torch.cat([part.flatten() for part in one]) for one in parts])
    return flat @ flat.T


def sgd(rate):
    return {"optimizer": lambda p: torch.optim.SGD(p, lr=rate), "batch_size": 4}


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize("has_loss", [False, True], ids=["own loss", "loss="])
@pytest.mark.parametrize(
    ("build", "read", "users"),
    [
        (llama, texts, shifted),
        (llama, packed, shifted),
        (bart, translations, smoothed),
        (t5, translations, smoothed),
        (adapted_bart, translations, smoothed),
    ],
)
def test_each_loss_is_the_trainers(build, read, users, has_loss, tmp_path):
    model, data, loss = build().double().eval(), read(), users if has_loss else None
    trainer = tf.Trainer(
        own := copy.deepcopy(model),
        tf.TrainingArguments(tmp_path, use_cpu=True, report_to="none"),
        compute_loss_func=loss and (lambda out, labels, **_: loss(out.logits, labels)),
    )

    def trainers(batch):
        if has_loss and own.config.is_encoder_decoder:
            collate = tf.DataCollatorForSeq2Seq(PadsNothing(), own, return_tensors="pt")
            batch = collate(
                [{k: v[i].tolist() for k, v in batch.items()} for i in range(len(batch["labels"]))]
            )
        return trainer.compute_loss(own, dict(batch))

    losses = list(map(trainers, rows(data)))
    found = retrain(model, data, data, torch.ones(1, 4), loss=loss, epochs=1, **sgd(0)).values[0]
    assert_close(found, torch.stack(losses).detach().double(), 1e-6)
    counts = (data["labels"] != -100).sum(1)
    assert_close((found * counts).sum() / counts.sum(), trainers(data).detach().double(), 1e-6)
    assert_close(gradient_gram(model, data, loss=loss), gram_of(own, losses), 1e-5)
    assert model.config.use_cache
    assert not any("forward" in vars(module) for module in model.modules())


class PadsNothing:
    padding_side, deprecation_warnings = "right", {}

    def pad(self, features, **_):
        return torch.utils.data.default_collate(
            [{k: torch.tensor(v) for k, v in f.items()} for f in features]
        )


def test_packed_texts_do_not_see_each_other():
    model, data = llama().double().eval(), packed()
    apart = (model(r["input_ids"].view(2, 3), labels=r["labels"].view(2, 3)) for r in rows(data))
    expected = gram_of(model, [out.loss for out in apart])
    assert_close(gradient_gram(model, data), expected, 1e-5)
    logits = {"forward": lambda model, inputs: model(**inputs).logits}
    plain = {"loss": lambda logits, labels: F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])}
    assert_close(gradient_gram(model, data, **logits, **plain), expected, 1e-5)


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **batch):
        return self.inner(**{key: value.to(self.inner.device) for key, value in batch.items()})


@pytest.mark.parametrize("form", ["pair", "forward=", "a tuple", "a holder", "of=", "collated"])
def test_a_decoder_reads_the_labels_in_every_form(form):
    model, data = bart().double().eval(), translations()
    expected = gram_of(model, [smoothed(model(**r).logits, r["labels"]) for r in rows(data)])
    options = {"loss": smoothed}
    if form == "pair":
        data = data["input_ids"], data["labels"]
    elif form == "forward=":
        options["forward"] = lambda model, inputs: model(**inputs)[0]
    elif form == "a tuple":
        options["forward"] = lambda model, inputs: model(**inputs, return_dict=False)[0]
    elif form == "a holder":
        model = Holder(model)
    elif form == "of=":
        options = {"of": smoothed}
    else:
        options["collate_fn"] = tf.default_data_collator
    assert_close(gradient_gram(model, data, **options), expected, 1e-9)


def test_a_decoder_among_other_targets_or_under_a_head_of_ones_own():
    model, data = bart().double().eval(), translations()
    x, y = data.values()
    weighted = {"loss": lambda logits, targets: smoothed(logits, targets[0]) * targets[1].mean()}
    found = gradient_gram(model, (x, (y, torch.ones(4))), **weighted)
    assert_close(found, gradient_gram(model, data, loss=smoothed), 1e-9)
    with pytest.raises(ValueError, match="Add decoder_input_ids"):
        gradient_gram(model, (x, (y, y)), **weighted)

    class Tags(Holder):
        def forward(self, input_ids, labels=None):
            return self.inner(input_ids).logits[:, -1, :3]

    def loss(logits, tags):
        return F.binary_cross_entropy_with_logits(logits, tags.double())

    head, tags = Tags(model), x[:, :3] % 2
    expected = gram_of(head, [loss(head(a[None]), b[None]) for a, b in zip(x, tags, strict=True)])
    assert_close(gradient_gram(head, {"input_ids": x, "labels": tags}, loss=loss), expected, 1e-9)


def test_a_decoder_keeps_the_input_that_it_is_given():
    model, data = bart().double().eval(), translations()
    data["decoder_input_ids"] = data["input_ids"].flip(1)
    expected = gram_of(model, [smoothed(model(**r).logits, r["labels"]) for r in rows(data)])
    assert_close(gradient_gram(model, data, loss=smoothed), expected, 1e-9)


@pytest.mark.parametrize("wrap", [lambda model: model, Holder])
@pytest.mark.parametrize("forward", [None, lambda model, inputs: model(**inputs).logits])
def test_a_swallowed_column_is_named(wrap, forward):
    model, data = wrap(llama().eval()), texts()
    options, ones = {"loss": shifted, "forward": forward}, torch.ones(4, 6, dtype=torch.long)
    with pytest.raises(ValueError, match="column 'attn_mask' of data"):
        gradient_gram(model, data | {"attn_mask": ones}, **options)
    # This one changes nothing here, but the model reads it.
    masked = gradient_gram(
        model, data | {"attention_mask": ones, "token_type_ids": ones}, **options
    )
    assert_close(masked, gradient_gram(model, data, **options), 1e-5)


def test_a_swallowed_column_of_text_or_of_some_examples():
    model, data = llama().eval(), texts()
    with pytest.raises(ValueError, match="column 'text'"):
        gradient_gram(model, data | {"text": list("abcd")})
    with pytest.raises(ValueError, match="column 'weight'"):
        twin_runs(model, *[data | {"weight": torch.ones(4)}] * 2, epochs=1, **sgd(0.1))
    examples = [{"input_ids": [3] * n, "labels": [4] * n} for n in (9, 8, 3)]
    examples[2]["seq_lengths"] = [1, 2]
    with pytest.raises(ValueError, match="column 'seq_lengths'"):
        gradient_gram(model, examples)


def test_the_packing_collators_own_columns_may_go_unread():
    model, ids = llama().double().eval(), texts()["input_ids"]
    collate = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    found = gradient_gram(model, [{"input_ids": row} for row in ids.tolist()], collate_fn=collate)
    assert_close(found, gradient_gram(model, {"input_ids": ids, "labels": ids}), 1e-6)


class Recurrent(nn.Module):
    def __init__(self, bidirectional=False):
        super().__init__()
        self.table, self.head = nn.Embedding(20, 4), nn.Linear(4 + 4 * bidirectional, 20)
        self.gru = nn.GRU(4, 4, batch_first=True, bidirectional=bidirectional)

    def forward(self, input_ids):
        return self.head(self.gru(self.table(input_ids))[0])


@pytest.mark.parametrize("build", [llama, Recurrent])
def test_unshifted_targets_are_refused(build):
    model, data = build().double().eval(), texts()
    ids = data["input_ids"]
    for call in (
        lambda: gradient_gram(model, (ids, ids)),
        lambda: gradient_gram(model, ({"input_ids": ids}, data["labels"])),
        lambda: gradient_gram(model, data, loss=smoothed),
        lambda: kernelized_similarity(model, (ids, ids)),
        lambda: twin_runs(model, (ids, ids), (ids, ids), epochs=1, **sgd(0.1)),
    ):
        with pytest.raises(ValueError, match=r"Shift them: \(ids\[:, :-1\], ids\[:, 1:\]\)"):
            call()
    advised = gradient_gram(model, (ids[:, :-1], ids[:, 1:]), loss=smoothed)
    assert_close(gradient_gram(model, (ids, ids), loss=shifted), advised, 1e-6)


def test_a_model_that_is_not_causal_may_copy_its_input():
    model, ids = Recurrent(bidirectional=True).double(), texts()["input_ids"]
    expected = gram_of(model, [F.cross_entropy(model(row[None])[0], row) for row in ids])
    assert_close(gradient_gram(model, (ids, ids)), expected, 1e-9)


@pytest.mark.parametrize("kind", [torch.tensor, list])
def test_one_example_goes_in_a_list(kind):
    model = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2))
    example = {"input_ids": kind([3, 4, 5]), "labels": kind([3, 4, 5])}
    with pytest.raises(ValueError, match="put it in a list"):
        self_influence(model, example, curvature="identity")
    assert len(self_influence(model, [example], curvature="identity")) == 1
