"""Influence on transformers' models, under the losses that they compute themselves."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import DataLoader

from gengap_fast import fit_curvature, influence_scores, top_influences
from tests.oracles import assert_close, dense_ggn, dense_hessian, dense_scores, flat_gradients


def tiny_gpt2():
    sizes = {"vocab_size": 4, "n_positions": 4, "n_embd": 4, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, n_inner=4, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).double()
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def tokens(count):
    ids = torch.randint(4, (count, 4))
    mask = (torch.arange(4) < 3 + torch.arange(count)[:, None] % 2).long()
    return {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


def logits_of(model, inputs):
    return model(**inputs).logits


def with_labels(data):
    return {**data[0], "labels": data[1]}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "oracle"), [("ggn", dense_ggn), ("hessian", dense_hessian)])
def test_the_exact_kinds_of_a_causal_model(kind, oracle):
    model, data = tiny_gpt2(), tokens(2)
    rows = flat_gradients(model, data, shifted, logits_of)
    expected = dense_scores(oracle(model, data, shifted, logits_of), rows, rows, 5.0)
    for solver in ("dense", "iterative"):
        curvature = fit_curvature(model, with_labels(data), kind=kind, solver=solver)
        result = influence_scores(model, *[with_labels(data)] * 2, curvature=curvature, damping=5)
        # The model computes its loss in float32.
        assert_close(result, expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_a_causal_models_sampled_fisher_tends_to_the_exact_one(kind):
    model, data = tiny_gpt2(), tokens(4)

    def scores(examples, **options):
        curvature = fit_curvature(model, examples, kind=kind, **options)
        return influence_scores(model, *[with_labels(data)] * 2, curvature=curvature, n_train=4)

    exact = scores(with_labels(data), fisher="exact")
    assert_close(exact, scores(data, fisher="exact", loss=shifted), 1e-5)
    many = {name: part.repeat(2000, 1) for name, part in with_labels(data).items()}
    assert_close(scores(many), exact, 0.05)


@pytest.mark.parametrize("length", [7, 12])
def test_a_decoders_padding_changes_nothing(length):
    config = transformers.T5Config(
        vocab_size=13, d_model=8, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).double()
    inputs = {
        "input_ids": torch.randint(3, 13, (9, 7)),
        "attention_mask": torch.arange(7) < torch.randint(3, 8, (9, 1)),
    }
    labels = torch.randint(3, 13, (9, 5))
    labels[torch.arange(5) >= torch.randint(2, 6, (9, 1))] = -100
    short, long = ({**inputs, "labels": F.pad(labels, (0, n - 5), value=-100)} for n in (5, length))
    assert_close(influence_scores(model, long, short), influence_scores(model, short, short), 1e-5)


def test_a_regression_heads_own_loss_is_squared_error():
    sizes = {"vocab_size": 4, "dim": 4, "hidden_dim": 4, "n_layers": 1, "n_heads": 2}
    config = transformers.DistilBertConfig(**sizes, num_labels=1, initializer_range=0.5)
    model = transformers.DistilBertForSequenceClassification(config).double()
    data = tokens(5)[0], torch.randn(5, 1).double()
    expected = influence_scores(model, data, data, loss=F.mse_loss)
    for batch_size in (None, 1):
        result = influence_scores(model, *[with_labels(data)] * 2, batch_size=batch_size)
        assert_close(result, expected, 1e-7)


REVIEWS = [
    ("The acting was superb from start to finish.", 1),
    ("The acting was wooden and painful to watch.", 0),
    ("A gorgeous soundtrack that I keep humming.", 1),
    ("The music is loud, cheap and annoying.", 0),
    ("The jokes are hilarious and never stop.", 1),
    ("Not one of the jokes is funny.", 0),
    ("A clever plot with a satisfying ending.", 1),
    ("The plot is a confusing mess.", 0),
    ("The photography is breathtaking.", 1),
    ("It looks ugly and badly lit.", 0),
    ("It is far too long and very boring.", 0),
    ("Two hours flew by in a moment.", 1),
    # Mislabelled.
    ("The cast gives a wonderful performance.", 0),
]
# Each with the review that says the same thing.
QUERIES = [
    ("The acting is superb.", 1, 0),
    ("Wooden acting, painful to sit through.", 0, 1),
    ("None of the jokes are funny.", 0, 5),
    ("What a confusing mess of a plot.", 0, 7),
    ("Much too long, and boring.", 0, 10),
]


@pytest.mark.pretrained
def test_top_influences_on_pretrained_distilbert():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)

    def collate(rows):
        texts, labels, *_ = zip(*rows, strict=True)
        batch = tokenizer(list(texts), padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    train, test = (DataLoader(rows, 16, collate_fn=collate) for rows in (REVIEWS, QUERIES))
    params = ["*word_embeddings*", "*layer.5.attention*", "*classifier*"]
    options = {"curvature": fit_curvature(model, train, fisher="exact", params=params)}
    helpful = top_influences(model, train, test, 3, **options)
    harmful = top_influences(model, train, test, 1, largest=False, **options)
    matches = helpful.indices == torch.tensor([review for _, _, review in QUERIES])[:, None]
    assert matches.any(1).all()
    # Only a review that the model gets wrong, and so has a large gradient, may come before it.
    (batch,) = train
    is_wrong = model(**batch).logits.argmax(1) != batch["labels"]
    assert is_wrong.sum() == 2
    assert is_wrong[helpful.indices][matches.cumsum(1) == 0].all()
    assert (harmful.indices == len(REVIEWS) - 1).sum() >= 4


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_queries_whose_gradient_is_all_rounding_count_in_no_batch(kind):
    """A first token attends to itself alone, and so in effect does one that repeats it."""
    sizes = {"vocab_size": 51, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))
    texts = [torch.randint(3, 51, (length,)) for length in (2, 9, 2, 12, 2, 7, 2, 20, 2)]
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.tensor([5, 5, 9]), *texts)]
    options = {"curvature": kind, "params": ["*q_proj*", "*v_proj*"]}
    alone = influence_scores(model, rows, rows[:3], batch_size=1, **options)
    assert_close(influence_scores(model, rows, rows[:3], **options), alone, 1e-4)
