"""Examples of many lengths share padded batches, where that changes nothing."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.data import default_collate

import gengap_fast as gf
from gengap_fast.data.batches import Batch
from gengap_fast.data.examples import Examples
from gengap_fast.data.padding import Padding, outline_of
from gengap_fast.gradients.capture.capture import Capture
from gengap_fast.gradients.checks.padding import FEWEST_SHAPES
from gengap_fast.gradients.engine import calls
from gengap_fast.gradients.engine.resume import ResumeFolder
from tests.oracles import assert_close
from tests.zoo import Net

pytestmark = pytest.mark.real_device("transformers counts its tokens with a GPU's histc", "mixtral")
WORDS = 30
SMALL = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 2}


@pytest.fixture
def padded(monkeypatch):
    """The sizes of the padded batches that the model has run on."""
    sizes, trace = [], Capture.trace

    def noting(self, batch, objective):
        sizes.extend([len(batch)] * bool(batch.unpadded))
        return trace(self, batch, objective)

    monkeypatch.setattr(Capture, "trace", noting)
    return sizes


def texts(lengths=range(3, 21)):
    lengths = list(lengths)
    random.Random(0).shuffle(lengths)
    return [torch.randint(4, WORDS, (length,)) for length in lengths]


def columns(ids, labels, has_mask=True):
    mask = {"attention_mask": torch.ones_like(ids)} if has_mask else {}
    return {"input_ids": ids, **mask, "labels": labels}


def llama(has_mask=True):
    config = transformers.LlamaConfig(**SMALL, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), [columns(x, x, has_mask) for x in texts()]


def mixtral():
    config = transformers.MixtralConfig(**SMALL, num_key_value_heads=1, num_local_experts=4)
    return transformers.MixtralForCausalLM(config), [columns(x, x) for x in texts()]


def t5():
    sizes = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1}
    config = transformers.T5Config(**sizes, num_heads=2, decoder_start_token_id=0)
    rows = [columns(x, y) for x, y in zip(texts(), texts()[::-1], strict=True)]
    return transformers.T5ForConditionalGeneration(config), rows


def bert():
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL))
    return model, [columns(x, x[0] % 2) for x in texts()]


def last_token_classifier():
    model = transformers.LlamaForSequenceClassification(
        transformers.LlamaConfig(**SMALL, pad_token_id=3)
    )
    return model, [columns(x, x[0] % 2) for x in texts()]


def own_losses(model, rows):
    for row in rows:
        yield model(**{key: value[None] for key, value in row.items()}).loss


def gram_by_loop(model, losses):
    model.eval()
    parts = (torch.autograd.grad(x, [*model.parameters()], materialize_grads=True) for x in losses)
    rows = torch.stack([torch.cat([part.flatten() for part in own]) for own in parts]).double()
    return rows @ rows.T


@pytest.mark.parametrize(
    "build", [llama, lambda: llama(False), mixtral, t5, bert, last_token_classifier]
)
def test_texts_of_many_lengths_run_together_and_keep_their_gradients(build, padded):
    model, rows = build()
    assert_close(gf.gradient_gram(model, rows), gram_by_loop(model, own_losses(model, rows)), 1e-5)
    assert padded == [len(rows)]


@pytest.mark.parametrize("build", [llama, t5, bert])
def test_directions_are_padded_too(build, padded):
    model, rows = build()
    gram = gram_by_loop(model, own_losses(model, rows))
    assert_close(gf.stiffness(model, rows), gram / gram.diag().outer(gram.diag()).sqrt(), 1e-5)
    assert padded


@pytest.mark.parametrize("build", [llama, mixtral, t5, bert])
@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_a_padded_fit_is_that_of_the_examples_alone(build, kind, padded):
    model, rows = build()
    alone = gf.influence_scores(model, rows, rows[:3], curvature=kind, batch_size=1)
    assert not padded
    together = gf.influence_scores(model, rows, rows[:3], curvature=kind)
    assert padded
    assert_close(together, alone, 2e-3)
    assert torch.equal(together, gf.influence_scores(model, rows, rows[:3], curvature=kind))


def pooling(pool, **more):
    def run(net, ids):
        return net.head(pool(net, net.table(ids), (ids != 0)[..., None]))

    return Net(run, table=nn.Embedding(WORDS, 6), head=nn.Linear(6, 3), **more).double()


def masked_mean(net, x, mask):
    return (x * mask).sum(1) / mask.sum(1)


def labelled(lengths=range(3, 21)):
    return [(ids, ids[0] % 3) for ids in texts(lengths)]


def gram_of(model, rows, loss=F.cross_entropy):
    return gram_by_loop(model, (loss(model(x[None]), y[None]) for x, y in rows))


def with_a_zero_row():
    model = pooling(lambda net, x, mask: x.sum(1))
    model.table.weight.data[0] = 0
    return model


def with_a_low_row():
    model = pooling(lambda net, x, mask: x.amax(1))
    model.table.weight.data[0] = -1
    return model


def with_a_closed_branch():
    """Its output ignores the padding, and the gradient of `mix` does not."""
    mix = nn.Linear(6, 6, bias=False)
    nn.init.zeros_(mix.weight)
    return pooling(lambda net, x, mask: masked_mean(net, x, mask) + net.mix(x.mean(1)), mix=mix)


@pytest.mark.parametrize(
    "build",
    [
        lambda: pooling(lambda net, x, mask: x.mean(1)),
        lambda: pooling(lambda net, x, mask: (x * mask).mean(1)),
        lambda: pooling(lambda net, x, mask: x[:, -1]),
        lambda: pooling(lambda net, x, mask: ((x + 2) * mask).amax(1)),
        lambda: pooling(lambda net, x, mask: F.adaptive_max_pool1d(((x + 2) * mask).mT, 1)[..., 0]),
        with_a_zero_row,
        with_a_low_row,
        with_a_closed_branch,
    ],
)
def test_a_model_that_reads_padding_gets_none(build, padded):
    model, rows = build(), labelled()
    assert_close(gf.gradient_gram(model, rows), gram_of(model, rows), 1e-12)
    assert not padded


@pytest.mark.parametrize(
    ("loss", "is_padded"),
    [
        (lambda out, y: F.cross_entropy(out.mT, y), True),
        (lambda out, y: F.cross_entropy(out.mT, y, ignore_index=5), True),
        (lambda out, y: F.cross_entropy(out.mT, y, reduction="none").mean(), False),
        (lambda out, y: F.cross_entropy(out.mT, y) + out.amax((1, 2)).mean(), False),
        (lambda out, y: -out.log_softmax(2).gather(2, y[..., None]).mean(), False),
    ],
)
def test_a_loss_by_position_must_ignore_the_padding(loss, is_padded, padded):
    model = nn.Sequential(nn.Embedding(WORDS, 6), nn.Tanh(), nn.Linear(6, WORDS)).double()
    rows = [(ids, ids.flip(0)) for ids in texts()]
    found = gf.gradient_gram(model, rows, loss=loss, collate_fn=default_collate)
    assert_close(found, gram_of(model, rows, loss), 1e-12)
    assert bool(padded) == is_padded


@pytest.mark.parametrize("stride", [2, 3, 4])
@pytest.mark.parametrize("first", range(4, 8))
def test_a_stride_that_drops_the_end_of_some_lengths(stride, first):
    model = pooling(lambda net, x, mask: F.avg_pool1d((x * mask).mT, stride).sum(2))
    rows = labelled(range(first, first + 17))
    assert_close(gf.gradient_gram(model, rows), gram_of(model, rows), 1e-12)


@pytest.mark.parametrize("rare", range(0, 18, 3))
def test_a_loss_that_reads_the_padding_for_one_example(rare):
    def loss(out, y):
        losses = F.cross_entropy(out.mT, y, reduction="none")
        return F.cross_entropy(out.mT, y) + (losses * (y == 1)).mean()

    model = nn.Sequential(nn.Embedding(WORDS, 6), nn.Tanh(), nn.Linear(6, WORDS)).double()
    rows = [(ids, ids.flip(0)) for ids in texts()]
    rows[rare][1][0] = 1
    found = gf.gradient_gram(model, rows, loss=loss, collate_fn=default_collate)
    assert_close(found, gram_of(model, rows, loss), 1e-12)


@pytest.mark.parametrize("length", range(3, 21, 2))
def test_a_model_that_reads_the_padding_for_one_example(length):
    def run(net, ids):
        x, is_rare = net.table(ids), (ids == 1).any(1, keepdim=True)
        return net.head(masked_mean(net, x, (ids != 0)[..., None]) + is_rare * x.mean(1))

    model, rows = Net(run, table=nn.Embedding(WORDS, 6), head=nn.Linear(6, 3)).double(), labelled()
    next(ids for ids, _ in rows if len(ids) == length)[1] = 1
    assert_close(gf.gradient_gram(model, rows), gram_of(model, rows), 1e-12)


def test_padding_that_breaks_a_model_is_given_up():
    def run(net, x):
        return net.head(x / x.norm(dim=2, keepdim=True)).mT

    model = Net(run, head=nn.Linear(4, 3)).double()
    rows = [(torch.randn(len(ids), 4).double(), ids % 3) for ids in texts()]
    found = gf.gradient_gram(model, rows, loss=F.cross_entropy, collate_fn=default_collate)
    assert_close(found, gram_of(model, rows), 1e-12)


@pytest.mark.parametrize("kind", ["kfac", "ekfac"])
def test_a_convolution_over_time_and_features_is_fitted_with_no_padding(kind):
    def pool(net, x, mask):
        return masked_mean(net, net.conv(F.pad(x, (1, 1, 2, 0))[:, None]).tanh().mean(1), mask)

    model, rows = pooling(pool, conv=nn.Conv2d(1, 2, 3)), labelled()
    alone = gf.self_influence(model, rows, curvature=kind, batch_size=1)
    assert_close(gf.self_influence(model, rows, curvature=kind), alone, 1e-9)


def test_a_table_with_a_row_for_each_class_is_not_taken_for_a_batch():
    def run(net, x):
        return (x[:, None] * net.turn(net.classes)).sum(2)

    model = Net(run, turn=nn.Linear(3, 4)).double()
    model.register_buffer("classes", torch.randn(2, 3).double())
    data = torch.randn(8, 4).double(), torch.tensor([0, 1, 0, 1, 1, 0, 0, 1])
    alone = gf.gradient_gram(model, data, of="logit", batch_size=1)
    assert_close(gf.gradient_gram(model, data, of="logit", batch_size=2), alone, 1e-12)


def test_a_training_step_takes_its_shapes_as_they_first_appear():
    examples = Examples.of(
        *(Batch(torch.ones(1, k), None, torch.tensor([k]), "x") for k in (3, 1, 2))
    )
    assert [cut.tolist() for cut in examples.cuts_of(np.arange(3))] == [[0], [1], [2]]


def test_padding_that_counts_only_in_a_later_batch_starts_the_call_again(padded):
    def pool(net, x, mask):
        return masked_mean(net, x, mask) * (2 if x.shape[1] == 11 else 1)

    model, rows = pooling(pool), labelled()
    assert_close(gf.gradient_gram(model, rows, batch_size=9), gram_of(model, rows), 1e-12)
    assert padded == [9]


@pytest.mark.parametrize("shapes", [FEWEST_SHAPES - 1, FEWEST_SHAPES])
def test_few_lengths_are_not_worth_the_trial(shapes, padded):
    model, rows = pooling(masked_mean), labelled([*range(2, 2 + shapes)] * 2)
    assert_close(gf.gradient_gram(model, rows), gram_of(model, rows), 1e-12)
    assert bool(padded) == (shapes == FEWEST_SHAPES)


@pytest.mark.parametrize(
    ("most", "most_bytes", "allowance", "sizes"),
    [(9, 999, 6, [4]), (9, 999, 5, [3, 1]), (2, 999, 6, [2, 2]), (9, 127, 6, [3, 1])],
)
def test_a_padded_batch_keeps_to_its_limits(most, most_bytes, allowance, sizes):
    batches = [Batch(torch.ones(1, k).long(), None, torch.tensor([k]), "x") for k in range(1, 5)]
    merged = [*Padding(outline_of(batches[0]), 0, 0, allowance).merged(batches, most, most_bytes)]
    assert list(map(len, merged)) == sizes
    assert torch.cat([batch.inputs.sum(1) for batch in merged]).tolist() == [1, 2, 3, 4]


def test_an_index_knows_its_padded_examples_again(tmp_path, padded):
    model, rows = pooling(masked_mean), labelled()
    index = gf.build_index(model, rows, tmp_path)
    assert padded
    found = index.top(rows[:2], k=3, train=rows)
    expected = gf.top_influences(model, rows, rows[:2], k=3, batch_size=1)
    assert torch.equal(found.indices, expected.indices)


def test_a_folder_whose_shapes_were_not_sorted_goes_on(tmp_path, monkeypatch):
    model, rows = pooling(masked_mean), labelled()
    order, record = Examples.order_by_shape, calls.Record

    def earlier(fields, *rest):
        return record({k: v for k, v in fields.items() if k != "by_size"}, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(calls, "Record", earlier)
        patch.setattr(Examples, "order_by_shape", lambda self, by_size=False: order(self, False))
        first = gf.influence_scores(model, rows, rows, resume_dir=tmp_path)
    monkeypatch.setattr(ResumeFolder, "write", None)
    assert torch.equal(gf.influence_scores(model, rows, rows, resume_dir=tmp_path), first)
    assert_close(first, gf.influence_scores(model, rows, rows, batch_size=1), 1e-8)
