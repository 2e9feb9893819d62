"""Outputs that end with the batch's longest example."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from gengap_fast import gradient_gram, influence_scores, token_influence
from tests import zoo
from tests.oracles import assert_close

LENGTH = 6


def packed(net, x, lengths):
    rows = net.gru(pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False))[0]
    return net.head(pad_packed_sequence(rows, True)[0])


def cut(net, x, lengths):
    return net.head(x[:, : lengths.max()].tanh())


def tagging(function, lengths, classes=3):
    model = zoo.Net(function, gru=nn.GRU(4, 4), head=nn.Linear(4, classes)).double()
    lengths, x = torch.tensor(lengths), torch.randn(len(lengths), LENGTH, 4).double()
    tags = torch.randint(classes, x.shape[:2])
    return model, (x, lengths), tags.masked_fill(torch.arange(LENGTH) >= lengths[:, None], -100)


def tag_loss(output, tags):
    return F.cross_entropy(output.mT, tags)


def alone(model, inputs, targets, scalar=tag_loss):
    rows = []
    for x, length, own in zip(*inputs, targets, strict=True):
        value = scalar(model(x[None], length[None]), own[None, :length])
        parts = torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows) @ torch.stack(rows).T


@pytest.mark.parametrize("function", [packed, cut])
@pytest.mark.parametrize("lengths", [[3, 6, 1, 2], [6, 3, 6], [2, 1, 4, 1], [4, 4], [2]])
@pytest.mark.parametrize(
    ("classes", "options"), [(3, {}), (3, {"loss": tag_loss}), (5, {"batch_size": 1})]
)
def test_each_example_gets_its_gradient_alone(function, lengths, classes, options):
    model, inputs, tags = tagging(function, lengths, classes)
    assert_close(gradient_gram(model, (inputs, tags), **options), alone(model, inputs, tags), 1e-12)


def test_as_many_classes_as_positions():
    model, inputs, tags = tagging(packed, [3, 6, 2], LENGTH)
    assert_close(gradient_gram(model, (inputs, tags)), alone(model, inputs, tags), 1e-12)


@pytest.mark.parametrize("has_positions", [True, False])
def test_a_loss_that_would_read_the_padding(has_positions):
    model, inputs, tags = tagging(packed, [6, 3, 2, 5])
    values = torch.randn(4, LENGTH, 3).double() * (tags >= 0)[..., None]

    def loss(output, target):
        return F.mse_loss(output, target) if has_positions else output.square().mean()

    data = inputs, values if has_positions else torch.zeros(4)
    assert_close(gradient_gram(model, data, loss=loss), alone(model, inputs, values, loss), 1e-12)


def test_scores_are_those_of_the_examples_with_no_padding():
    model, inputs, tags = tagging(packed, [4, 6, 2, 5])
    items = [((x[:n], n), own[:n]) for x, n, own in zip(*inputs, tags, strict=True)]
    for call in (influence_scores, token_influence):
        expected = call(model, DataLoader(items), DataLoader(items))
        assert_close(call(model, (inputs, tags), (inputs, tags)), expected, 1e-9)


def test_examples_that_also_interact_are_refused():
    model, inputs, tags = tagging(lambda n, x, lengths: cut(n, x - x.mean(0), lengths), [6, 3, 2])
    with pytest.raises(ValueError, match="Examples interact"):
        gradient_gram(model, (inputs, tags))
