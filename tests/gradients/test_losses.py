import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import gradient_gram
from tests import zoo
from tests.oracles import assert_close, gram_of, loop_gradients, loop_gram, margin


def branching(output, target):
    return output.sum() if target.item() else output.square().sum()


@pytest.mark.parametrize(
    ("loss", "regression"),
    [
        (F.cross_entropy, False),
        (nn.CrossEntropyLoss(reduction="sum", label_smoothing=0.1), False),
        (nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.1]).double(), reduction="none"), False),
        (nn.MultiMarginLoss(), False),
        (branching, False),
        (nn.MSELoss(), True),
        (lambda output, target: (output - target).square().sum(1), True),
        (lambda output, target: (output - target).square().mean(1).sqrt(), True),
    ],
)
def test_a_loss_is_that_of_the_example_alone(loss, regression):
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    y = torch.randn(7, 3) if regression else y
    expected = loop_gram(model, x, y, scalar=loss)
    assert_close(gradient_gram(model, (x, y), loss=loss), expected, 1e-12)


@pytest.mark.parametrize("squeezed", [False, True])
@pytest.mark.parametrize(
    "labels", [torch.tensor([0, 1, 1]), torch.tensor([[True], [False], [True]])]
)
def test_a_single_logit_gets_binary_cross_entropy(squeezed, labels):
    model = zoo.Net(
        lambda n, x: n.a(x).squeeze() if squeezed else n.a(x), a=nn.Linear(4, 1)
    ).double()
    x = torch.randn(3, 4)

    def loss(output, y):
        return F.binary_cross_entropy_with_logits(output.flatten(), y.double().flatten())

    expected = loop_gram(model, x, labels, scalar=loss)
    assert_close(gradient_gram(model, (x, labels), batch_size=2), expected, 1e-12)


@pytest.mark.parametrize("classes_last", [True, False])
def test_a_mean_over_the_positions_that_count(classes_last):
    model = nn.Linear(4, 3).double()
    x, y = torch.randn(4, 5, 4), torch.randint(3, (4, 5))
    y[0, 2:] = y[2, 0] = -100
    expected = loop_gram(model, x, y, scalar=lambda out, y: F.cross_entropy(out.mT, y))
    forward = None if classes_last else lambda model, x: model(x).mT
    assert_close(gradient_gram(model, (x, y), forward=forward), expected, 1e-12)


def test_confident_examples_keep_their_gradient_in_float32():
    model = nn.Linear(1, 3, bias=False)
    model.weight.data = torch.tensor([[1.0], [0.0], [-0.1]])
    x, y = torch.tensor([[5.0], [15.0], [18.0], [25.0]]), torch.zeros(4).long()
    ratios = gradient_gram(model, (x, y)) / loop_gram(model, x, y)
    assert (ratios - 1).abs().max() < 1e-4


def test_masked_logits():
    mask = torch.tensor([0, 0, 0, -torch.inf])
    model = zoo.Net(lambda net, x: net.a(x) + mask.to(x.device), a=nn.Linear(4, 4)).double()
    data = zoo.labelled(5, 4)
    assert_close(gradient_gram(model, data), loop_gram(model, *data), 1e-12)


def test_a_language_model_with_its_own_loss_and_padding():
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 8}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).double()
    ids = torch.randint(20, (4, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [3], [4], [6]])).long()
    data = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    expected = loop_gradients(model, data, ids, scalar=lambda output, _: output.loss)
    # Its loss is computed in float32.
    assert_close(gradient_gram(model, data), gram_of(expected), 1e-6)

    with pytest.raises(ValueError, match=r"label is out of range.*example 2 of data"):
        gradient_gram(model, {**data, "labels": ids + torch.tensor([[0], [0], [20], [0]])})
    # Its margin is not the one of unshifted labels, and forward= must not swap the loss for that.
    with pytest.raises(ValueError, match="causal language model"):
        gradient_gram(model, data, of="margin")
    with pytest.raises(ValueError, match="may shift its labels"):
        gradient_gram(model, data, forward=lambda model, inputs: model(**inputs))


def test_the_margin_of_a_model_that_needs_its_labels_as_an_input():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 9, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, decoder_start_token_id=0)).double()
    data = {"input_ids": torch.randint(9, (4, 5)), "labels": torch.randint(9, (4, 3))}

    def mean_margin(output, labels):
        return sum(margin(output.logits[:, t], labels[:, t]) for t in range(3)) / 3

    expected = loop_gram(model, data, data["labels"], scalar=mean_margin)
    assert_close(gradient_gram(model, data, of="margin"), expected, 1e-6)
