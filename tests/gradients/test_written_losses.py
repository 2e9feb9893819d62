"""Losses as people write them. Each is right, or its error has a way out that works."""

import types
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from gengap_fast import fit_curvature, gradient_gram, influence_scores, stiffness
from tests import zoo
from tests.gradients.exactness import own_loss_gradients
from tests.gradients.test_real_models import SMALL, TEXT, shaken
from tests.oracles import assert_close, dense_ggn, dense_scores, flat_gradients, gram_of, loop_gram

WEIGHTS = torch.tensor([1.0, 9.0, 0.2], dtype=torch.float64)


def assert_scores_tend_to(gram, model, data, tolerance=1e-9, **options):
    """Far above every eigenvalue, the damping leaves the plain product."""
    scores = influence_scores(model, data, data, damping=1e14, **options)
    assert_close(1e14 * len(gram) * scores, gram, tolerance)


def with_own_loss(loss, layer):
    def function(net, x, labels):
        logits = net.layer(x)
        return {"logits": logits, "loss": net.loss(logits, labels)}

    return zoo.Net(function, layer=layer, loss=loss).double()


def weighted_by_hand(output, labels, ignored=-100):
    """For one example."""
    counted = labels != ignored
    losses = -output.log_softmax(1).gather(1, (labels * counted)[:, None])[:, 0]
    return (WEIGHTS[labels * counted] * losses * counted).sum() / counted.sum().clamp_min(1)


WEIGHTED = {
    "module": (nn.CrossEntropyLoss(WEIGHTS), -100),
    "function": (
        lambda output, labels: F.cross_entropy(output, labels, WEIGHTS.to(output.device)),
        -100,
    ),
    "nll": (
        lambda output, labels: F.nll_loss(output.log_softmax(1), labels, WEIGHTS.to(output.device)),
        -100,
    ),
    "ignoring 255": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=255), 255),
    "ignoring a class": (nn.CrossEntropyLoss(WEIGHTS, ignore_index=0), 0),
}


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("positions", [(), (4,), (3, 3)])
@pytest.mark.parametrize("name", WEIGHTED)
def test_class_weights_count_and_a_row_with_no_label_is_zero(name, positions, is_own):
    loss, ignored = WEIGHTED[name]
    layer = [nn.Linear(2, 3), nn.Conv1d(2, 3, 1), nn.Conv2d(2, 3, 1)][len(positions)].double()
    x, y = torch.randn(9, 2, *positions), torch.randint(3, (9, *positions))
    y[torch.rand(y.shape) < 0.2] = y[0] = ignored

    def definition(output, labels):
        return weighted_by_hand(output, labels, ignored)

    rows = flat_gradients(layer, (x, y), definition)
    model, data, options = layer, (x, y), {"loss": loss}
    if is_own:
        model, data, options = with_own_loss(loss, layer), {"x": x, "labels": y}, {}
    for batch_size in (None, 1):
        gram = gradient_gram(model, data, batch_size=batch_size, **options)
        assert_close(gram, rows @ rows.T, 1e-12)
        assert not gram[0].any()
    assert_scores_tend_to(gram, model, data, **options)
    expected = dense_scores(dense_ggn(layer, (x, y), definition), rows, rows)
    assert_close(influence_scores(model, data, data, curvature="ggn", **options), expected, 1e-9)


def test_a_loss_that_cannot_be_hashed():
    @dataclass
    class Scaled:
        factor: float

        def __call__(self, output, labels):
            return self.factor * F.cross_entropy(output, labels)

    model, data = zoo.mlp().double(), zoo.labelled(6, 6)
    assert_close(gradient_gram(model, data, loss=Scaled(2)), 4 * loop_gram(model, *data), 1e-12)


def test_a_sum_stays_a_sum():
    model, x, y = nn.Conv1d(2, 3, 1).double(), torch.randn(6, 2, 4), torch.randint(3, (6, 4))
    expected = 16 * loop_gram(model, x, y, scalar=weighted_by_hand)
    loss = nn.CrossEntropyLoss(WEIGHTS, reduction="sum")
    assert_close(gradient_gram(model, (x, y), loss=loss), expected, 1e-12)


@pytest.mark.parametrize("is_own", [False, True])
def test_weights_that_cancel_by_hand_are_refused(is_own):
    def gram(divisor):
        def loss(output, labels):
            total = (
                WEIGHTS.to(output.device)[labels]
                * F.cross_entropy(output, labels, reduction="none")
            ).sum()
            return total / divisor(labels)

        if is_own:
            return gradient_gram(with_own_loss(loss, model), {"x": x, "labels": y})
        return gradient_gram(model, (x, y), loss=loss)

    model, x, y = zoo.mlp().double(), torch.randn(200, 6), torch.zeros(200).long()
    y[77] = 1
    with pytest.raises(ValueError, match="divide by the number of examples"):
        gram(lambda labels: WEIGHTS.to(labels.device)[labels].sum())
    assert_close(gram(len), loop_gram(model, x, y, scalar=weighted_by_hand), 1e-12)


def test_a_sentence_with_no_masked_token():
    model = shaken(hf.BertForMaskedLM(hf.BertConfig(**TEXT)))
    ids, labels = torch.randint(4, 40, (5, 6)), torch.full((5, 6), -100)
    labels[1:4, 2] = ids[1:4, 2]
    data = {"input_ids": ids, "labels": labels}
    expected = loop_gram(model, data, labels, scalar=lambda output, _: output.loss)
    assert_close(gradient_gram(model, data), expected, 1e-9)
    assert_scores_tend_to(expected, model, data)
    assert stiffness(model, data).diag().round().tolist() == [0, 1, 1, 1, 0]


SQUEEZED = {
    "probabilities": (lambda o, t: F.binary_cross_entropy(o.sigmoid().squeeze(), t), 1, ()),
    "logits": (lambda o, t: F.binary_cross_entropy_with_logits(torch.squeeze(o), t), 1, ()),
    "twice": (lambda o, t: F.mse_loss(o.squeeze(-1).squeeze(-1), t), 1, ()),
    "several outputs": (lambda o, t: F.binary_cross_entropy(o.squeeze().sigmoid(), t), 3, (3,)),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_a_loss_that_squeezes(name):
    loss, outputs, shape = SQUEEZED[name]
    model, x, y = nn.Linear(4, outputs).double(), torch.randn(8, 4), torch.rand(8, *shape)
    expected = loop_gram(
        model, x, y, scalar=lambda o, t: loss(torch.cat([o, o]), torch.cat([t, t]))
    )
    assert_close(gradient_gram(model, (x, y), loss=loss), expected, 1e-12)
    assert_scores_tend_to(expected, model, (x, y), loss=loss)


@pytest.mark.parametrize(
    ("loss", "axis"),
    [
        (
            lambda o, t, *axis: F.kl_div(
                o.squeeze(*axis).log_softmax(-1), t, reduction="batchmean"
            ),
            1,
        ),
        (lambda o, t, *axis: -(o.squeeze(*axis).log_softmax(0) * t[0]).sum(), 0),
    ],
)
def test_a_squeeze_that_changes_the_value_must_name_its_axis(loss, axis):
    model, data = nn.Linear(4, 3).double(), (torch.randn(8, 4), torch.rand(8, 3))
    with pytest.raises(ValueError, match="Name the axis"):
        gradient_gram(model, data, loss=loss, batch_size=1)
    expected = loop_gram(model, *data, scalar=lambda o, t: loss(o, t, axis))
    gram = gradient_gram(model, data, loss=lambda o, t: loss(o, t, axis), batch_size=1)
    assert_close(gram, expected, 1e-12)


@pytest.mark.parametrize("batch_size", [None, 1])
def test_a_models_own_loss_that_squeezes(batch_size):
    layer, x, y = nn.Linear(4, 1).double(), torch.randn(8, 4), torch.rand(8)
    model = with_own_loss(SQUEEZED["logits"][0], layer)
    expected = loop_gram(layer, x, y[:, None], scalar=F.binary_cross_entropy_with_logits)
    assert_scores_tend_to(expected, model, {"x": x, "labels": y}, batch_size=batch_size)


def info_nce(output, _):
    return F.cross_entropy(
        output[:, 0] @ output[:, 1].T, torch.arange(len(output), device=output.device)
    )


def triplets(output, labels):
    distances, is_same = torch.cdist(output[:, 0], output[:, 0]), labels[:, None] == labels
    gaps = (distances[:, :, None] - distances[:, None] + 1).relu()
    return (gaps * (is_same[:, :, None] & ~is_same[:, None])).sum() + 0 * output.sum()


COUPLED = {
    "InfoNCE": info_nce,
    "the targets as negatives": lambda o, y: F.cross_entropy(
        o[:, 0, y], torch.arange(len(y), device=y.device)
    ),
    "triplets": triplets,
    "Cox": lambda output, _: (output[:, 0, 0].logcumsumexp(0) - output[:, 0, 0]).mean(),
    "root mean square": lambda output, _: output.square().mean().sqrt(),
    "a small penalty": lambda o, y: F.cross_entropy(o[:, 0], y) + 1e-3 * o.mean(0).square().sum(),
}


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("name", COUPLED)
def test_a_loss_that_couples_examples_is_refused_unless_they_are_asked_for_alone(name, is_own):
    layer, (x, y), loss = nn.Linear(5, 4).double(), zoo.labelled(12, 2, 5), COUPLED[name]
    model, data, options = layer, (x, y), {"loss": loss}
    if is_own:
        model, data, options = with_own_loss(loss, layer), {"x": x, "labels": y}, {}
    for call in (gradient_gram, stiffness, fit_curvature):
        with pytest.raises(ValueError, match=r"couples the examples.*batch_size=1"):
            call(model, data, **options)
    expected = loop_gram(layer, x, y, scalar=loss)
    assert_close(gradient_gram(model, data, batch_size=1, **options), expected, 1e-12)


@pytest.mark.parametrize("is_joined", [False, True])
def test_two_towers_under_a_contrastive_loss_of_their_own(is_joined):
    def function(net, query, passage):
        if is_joined:
            left, right = net.a(torch.cat([query, passage])).chunk(2)
        else:
            left, right = net.a(query), net.b(passage)
        return {
            "loss": F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device))
        }

    model = zoo.Net(function, a=nn.Linear(5, 4), b=nn.Linear(5, 4))
    with pytest.raises(ValueError, match="own loss couples"):
        gradient_gram(model, {"query": torch.randn(6, 5), "passage": torch.randn(6, 5)})


def by_pixel(output, labels):
    return F.cross_entropy(output, labels.clamp_min(0), reduction="none")


@pytest.mark.parametrize(
    ("loss", "is_sound"),
    [
        (lambda o, y: (by_pixel(o, y) * (y >= 0)).sum() / (y >= 0).sum(), True),
        (lambda o, y: by_pixel(o, y).sum() / (y > 0).sum().clamp_min(1), True),
        (lambda o, y: F.cross_entropy(o, y) + o.square().sum(), True),
        (
            lambda o, y: (
                (by_pixel(o, y) * (w := WEIGHTS.to(y.device)[y.clamp_min(0)])).sum() / w.sum()
            ),
            False,
        ),
    ],
)
def test_over_several_labels_a_loss_may_divide_by_a_count_and_not_by_weights(loss, is_sound):
    model, x, y = nn.Conv1d(2, 3, 1).double(), torch.randn(9, 2, 7), torch.randint(3, (9, 7))
    y[:, 1:][torch.rand(9, 6) < 0.3] = -100
    if is_sound:
        assert_close(
            gradient_gram(model, (x, y), loss=loss), loop_gram(model, x, y, scalar=loss), 1e-12
        )
    else:
        with pytest.raises(ValueError, match="weight cancels"):
            gradient_gram(model, (x, y), loss=loss)


def test_coupling_shows_where_no_two_examples_share_a_batch():
    batches = [(torch.randn(1, length, 5), torch.zeros(1)) for length in (2, 3, 4)]
    with pytest.raises(ValueError, match="couples the examples"):
        gradient_gram(nn.Linear(5, 4), batches, loss=info_nce)


@pytest.mark.parametrize("shape", [(4,), (4, 4)])
def test_two_axes_that_could_be_the_classes(shape):
    model = (nn.Conv1d if len(shape) == 1 else nn.Conv2d)(2, 4, 1).double()
    data = torch.randn(5, 2, *shape), torch.randint(4, (5, *shape))
    with pytest.raises(ValueError, match=r"in two ways.*loss=F\.cross_entropy"):
        gradient_gram(model, data)
    for loss in (
        F.cross_entropy,
        lambda output, labels: F.cross_entropy(output.movedim(-1, 1), labels),
    ):
        expected = loop_gram(model, *data, scalar=loss)
        assert_close(gradient_gram(model, data, loss=loss), expected, 1e-12)


@pytest.mark.parametrize("lengths", [(4, 2), (4, 6)])
def test_other_lengths_tell_which_axis_has_the_classes(lengths):
    model = nn.Linear(2, 4).double()
    batches = [(torch.randn(3, n, 2), torch.randint(4, (3, n))) for n in lengths]
    rows = torch.cat(
        [flat_gradients(model, b, lambda o, y: F.cross_entropy(o.mT, y)) for b in batches]
    )
    assert_close(gradient_gram(model, batches), rows @ rows.T, 1e-12)


def own_gram(model, data):
    return loop_gram(model, data, next(iter(data.values())), scalar=lambda output, _: output.loss)


def test_a_segmenters_own_loss_on_upsampled_logits():
    sizes = {"depths": [1], "sr_ratios": [1], "hidden_sizes": [4], "patch_sizes": [3]}
    sizes |= {"strides": [2], "num_attention_heads": [1], "mlp_ratios": [1]}
    config = hf.SegformerConfig(num_encoder_blocks=1, decoder_hidden_size=4, num_labels=3, **sizes)
    model = shaken(hf.SegformerForSemanticSegmentation(config))
    data = {"pixel_values": torch.randn(4, 3, 6, 6), "labels": torch.randint(3, (4, 6, 6))}
    data["labels"][:, 0] = 255
    assert_scores_tend_to(own_gram(model, data), model, data)


def test_a_span_loss():
    model = shaken(hf.BertForQuestionAnswering(hf.BertConfig(**TEXT)))
    data = {"input_ids": torch.randint(9, (5, 6)), "start_positions": torch.arange(5)}
    data["end_positions"] = data["start_positions"] + 1
    expected = own_gram(model, data)
    assert_close(gradient_gram(model, data), expected, 1e-9)
    with pytest.raises(ValueError, match='fisher="empirical"'):
        influence_scores(model, data, data)
    curvature = fit_curvature(model, data, fisher="empirical")
    assert_scores_tend_to(expected, model, data, curvature=curvature)

    options = {"forward": lambda model, x: model(**x).loss, "loss": lambda output, _: output}
    with pytest.raises(ValueError, match="batch_size=1 and loss="):
        gradient_gram(model, data, **options)
    assert_close(gradient_gram(model, data, batch_size=1, **options), expected, 1e-9)


def test_a_models_own_ctc_loss():
    sizes = {"conv_dim": (4,), "conv_stride": (4,), "conv_kernel": (6,), "vocab_size": 8}
    sizes |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    model = hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SMALL, **sizes)).eval()
    data = {"input_values": torch.randn(4, 60), "labels": torch.randint(1, 8, (4, 4))}
    with pytest.raises(ValueError, match='fisher="empirical"'):
        influence_scores(model, data, data)
    curvature = fit_curvature(model, data, fisher="empirical")
    assert_scores_tend_to(own_gram(model, data), model, data, 1e-4, curvature=curvature)


def test_ctc_as_the_users_loss():
    def loss(output, targets):
        lengths = torch.full((len(output),), output.shape[1])
        return F.ctc_loss(output.log_softmax(2).transpose(0, 1), targets[0], lengths, targets[1])

    model, x = nn.Linear(3, 5).double(), torch.randn(6, 9, 3)
    targets = torch.randint(1, 5, (6, 3)), torch.tensor([3, 1, 2, 3, 3, 2])
    rows = []
    for i in range(6):
        value = loss(model(x[i : i + 1].double()), [part[i : i + 1] for part in targets])
        rows.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(value, [*model.parameters()])])
        )
    rows, data = torch.stack(rows), (x, targets)
    with pytest.raises(ValueError, match='fisher="empirical"'):
        influence_scores(model, data, data, loss=loss)
    curvature = fit_curvature(model, data, loss=loss, fisher="empirical")
    assert_scores_tend_to(rows @ rows.T, model, data, loss=loss, curvature=curvature)


@pytest.mark.parametrize("void", [-100, 1])
@pytest.mark.parametrize("is_weighted", [True, False])
def test_an_own_loss_over_several_labels_must_divide_by_their_number(void, is_weighted):
    def forward(net, x, labels):
        logits, labels = net.a(x), labels[:, 1:]
        counted = labels != void
        weights = counted * (1 + 4 * (labels == 2))
        losses = F.cross_entropy(logits[:, :-1].mT, labels * counted, reduction="none")
        total = (weights if is_weighted else counted).sum()
        return types.SimpleNamespace(logits=logits, loss=(losses * weights).sum() / total)

    model, y = zoo.Net(forward, a=nn.Linear(3, 4)).double(), torch.randint(2, 4, (8, 6))
    y[torch.arange(6) > torch.arange(8)[:, None] % 5 + 1] = void
    data = {"x": torch.randn(8, 6, 3).double(), "labels": y}
    if is_weighted:
        with pytest.raises(ValueError, match="weighs the examples of a batch against each other"):
            gradient_gram(model, data)
    else:
        assert_close(gradient_gram(model, data), gram_of(own_loss_gradients(model, [data])), 1e-12)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_an_own_loss_may_average_over_positions_that_it_picks(dtype):
    def forward(net, x, labels):
        logits, picked = net.a(x), (x[..., 0] > 0) | (torch.arange(6, device=x.device) == 0)
        loss = F.cross_entropy(logits[picked], labels[picked])
        return types.SimpleNamespace(logits=logits, loss=loss)

    model = zoo.Net(forward, a=nn.Linear(3, 4)).to(dtype)
    data = {"x": torch.randn(8, 6, 3).to(dtype), "labels": torch.randint(4, (8, 6))}
    expected = gram_of(own_loss_gradients(model, [data]))
    assert_close(gradient_gram(model, data), expected, 10 * torch.finfo(dtype).eps)
