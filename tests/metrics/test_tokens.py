import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.autograd.function import once_differentiable

from gengap_fast import fit_curvature, influence_scores, token_influence
from gengap_fast.curvature.exact.label_slopes import LabelSlopes
from tests import zoo
from tests.curvature.test_language_models import logits_of, shifted, tiny_gpt2, tokens, with_labels
from tests.metrics.test_influence import CURVATURES
from tests.oracles import assert_close, call, dense_ggn, flat_gradients


def tagger(middle=torch.tanh, classes=3):
    parts = {"a": nn.Embedding(7, 2), "b": nn.Linear(2, 2), "c": nn.Linear(2, classes)}
    return zoo.Net(lambda net, x: net.c(middle(net.b(net.a(x).cumsum(1)))), **parts).double()


def tagged(count):
    labels = torch.randint(3, (count, 4))
    labels[0], labels[1::2, 1] = -100, -100
    return torch.randint(7, (count, 4)), labels


def tagging(output, labels, **options):
    losses = F.cross_entropy(output.mT, labels, reduction="none", **options)
    return losses / labels.ne(-100).sum().clamp_min(1)


def by_autograd(model, train, test, shares, inverse=None, forward=call):
    """`shares(output, labels)` is `[1, T]`."""
    right = flat_gradients(model, test, shares, forward).T
    right = right if inverse is None else inverse @ right
    lefts = (
        flat_gradients(model, train, lambda *a, t=t: shares(*a)[:, t], forward)
        for t in range(train[1].shape[1])
    )
    return torch.stack([left @ right for left in lefts], 2) / len(train[1])


@pytest.mark.parametrize("loss", [None, shifted])
def test_examples_that_a_collator_packs_into_one_row(loss):
    model = tiny_gpt2().double()
    rows = [{"input_ids": ids, "labels": ids} for ids in ([1, 2, 3], [2, 2, 2, 2], [3, 1])]
    packing = transformers.DataCollatorWithFlattening()
    options = {"curvature": "identity", "loss": loss}
    found = token_influence(model, rows, rows, collate_fn=packing, **options)
    plain = [{key: torch.tensor([value]) for key, value in row.items()} for row in rows]
    assert found.shape == (3, 3, 4)
    assert_close(found, token_influence(model, iter(plain), iter(plain), **options), 1e-5)


def test_each_entry_is_autograds_under_a_dense_inverse():
    model, train, test = tagger(), tagged(6), tagged(3)
    curvature = dense_ggn(model, train, tagging)
    inverse = torch.linalg.inv(curvature + 0.2 * torch.eye(len(curvature)).double())
    found = token_influence(model, train, test, curvature="ggn", damping=0.2)
    assert_close(found, by_autograd(model, train, test, tagging, inverse), 1e-9)
    assert not found.transpose(1, 2)[train[1] == -100].any()


@pytest.mark.parametrize("name", CURVATURES)
def test_the_shares_add_up_over_many_tiles(name):
    model, train, test = tagger(), tagged(13), tagged(5)
    options = {"curvature": fit_curvature(model, train, **CURVATURES[name]), "damping": 2.0}
    options |= {"of": "margin", "n_train": 40}
    found = token_influence(model, train, test, max_memory=16_000, **options)
    assert_close(found.sum(2), influence_scores(model, train, test, **options), 1e-8)


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.2}, {"weight": torch.arange(3.0).double()}]
)
def test_a_loss_with_options(options):
    model, train, test = tagger(), tagged(5), tagged(2)

    def loss(output, labels):
        return F.cross_entropy(output.mT, labels, **{k: _on(output, x) for k, x in options.items()})

    expected = by_autograd(model, train, test, lambda *a: tagging(*a, **options))
    assert_close(
        token_influence(model, train, test, curvature="identity", loss=loss), expected, 1e-10
    )


def _on(output, value):
    return value.to(output) if isinstance(value, torch.Tensor) else value


def causal(logits, labels):
    return F.pad(tagging(logits[:, :-1], labels[:, 1:]), (1, 0))


@pytest.mark.parametrize("form", ["own loss", "given loss", "ragged"])
def test_a_causal_model_counts_as_its_labels_do(form, monkeypatch):
    monkeypatch.setattr(LabelSlopes, "_one_by_one", None)
    model, train, test = tiny_gpt2(), tokens(5), tokens(2)
    train[1][0, :2], train[1][1] = -100, 2
    expected = by_autograd(model, train, test, causal, forward=logits_of)
    data, options = [with_labels(train), with_labels(test)], {"curvature": "identity"}
    if form == "given loss":
        data, options["loss"] = [train, test], shifted
    elif form == "ragged":
        lengths = train[0]["attention_mask"].sum(1)
        data[0] = [{k: x[i, :n] for k, x in data[0].items()} for i, n in enumerate(lengths)]
    # The model computes its loss in float32.
    assert_close(token_influence(model, *data, **options), expected, 1e-5)


def test_a_learned_prompt_moves_no_label():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1)
    model, ids = peft.get_peft_model(tiny_gpt2(), config), torch.randint(4, (3, 3))
    data = {"input_ids": ids, "labels": ids.masked_fill(torch.eye(3) > 0, -100)}
    found = token_influence(model, data, data, curvature="identity")
    assert torch.equal(found.any(1), data["labels"] != -100)
    assert_close(found.sum(2), influence_scores(model, data, data, curvature="identity"), 1e-5)


def test_a_decoder_has_its_own_length():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=9, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    data = {"input_ids": torch.randint(9, (4, 6)), "labels": torch.randint(9, (4, 3))}
    found = token_influence(model, data, data)
    assert found.shape == (4, 4, 3)
    assert_close(found.sum(2), influence_scores(model, data, data), 1e-4)


@pytest.mark.parametrize(("first", "end"), [(0, 5), (1, 4), (0, 3), (2, 5)])
def test_equal_labels_keep_their_places(first, end):
    model = tagger(classes=4)
    data = torch.randint(7, (2, 5)), torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 2, 2]])

    def kept(labels):
        return labels.masked_fill(labels == 2, -100)[:, first:end]

    def shares(output, labels):
        return F.pad(tagging(output[:, first:end], kept(labels)), (first, 5 - end))

    def loss(output, labels):
        return F.cross_entropy(output[:, first:end].mT, kept(labels))

    found = token_influence(model, data, data, curvature="identity", loss=loss)
    assert_close(found, by_autograd(model, data, data, shares), 1e-10)


def _opaque(decorate):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(y := x.tanh())
            return y

        @staticmethod
        @decorate
        def backward(context, slopes):
            return slopes * (1 - context.saved_tensors[0] ** 2)

    return Tanh.apply


@pytest.mark.parametrize("decorate", [once_differentiable, torch.no_grad()])
def test_a_backward_pass_that_has_no_derivative(decorate):
    model, train, test = tagger(_opaque(decorate)), tagged(4), tagged(2)
    found = token_influence(model, train, test, curvature="identity")
    assert_close(found, by_autograd(model, train, test, tagging), 1e-10)


@pytest.mark.parametrize("classes", [3, 300])
def test_confident_labels_keep_their_digits(classes):
    model, x = tagger(classes=classes).float(), torch.randint(7, (4, 4))
    model.c.bias.data[0] = 22
    data = x, torch.zeros_like(x)
    found = token_influence(model, data, data, curvature="identity")
    assert_close(found, by_autograd(model, data, data, tagging), 1e-4)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda output, y: F.cross_entropy(output.mT, y) + output.mean(), "no share for each"),
        (lambda output, y: F.cross_entropy(output.mT, y.flip(1)), "as one run"),
    ],
)
def test_a_loss_that_cannot_be_split(loss, message):
    data = torch.randint(7, (2, 3)), torch.tensor([[0, 1, 2]] * 2)
    with pytest.raises(ValueError, match=message):
        token_influence(tagger(classes=4), data, data, loss=loss, curvature="identity")


def test_targets_that_are_no_labels():
    data = torch.randn(4, 2), torch.randn(4, 2)
    with pytest.raises(ValueError, match="no integer labels"):
        token_influence(nn.Linear(2, 2), data, data, loss=F.mse_loss)
