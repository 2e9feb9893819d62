"""How much each check looks at, from both sides, with no limit patched."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import IterableDataset

import gengap_fast as gf
from gengap_fast.gradients.checks.gradient_check import GradientCheck
from gengap_fast.gradients.engine import signing
from gengap_fast.gradients.engine.context import Options, run_call
from gengap_fast.gradients.engine.signing import signed
from gengap_fast.gradients.losses.objectives import Scalar
from gengap_fast.storage import signatures
from tests import zoo
from tests.limits.problems import Drifting, Passes, around, regression, rows, watching
from tests.oracles import assert_close

SQUARED = {"curvature": "identity", "loss": F.mse_loss, "max_memory": "8GiB"}


def enlarged(model, weight_bytes=8 << 20):
    """With frozen weights that it never uses, so that a pass seems dear and is not."""
    size = weight_bytes - sum(parameter.nbytes for parameter in model.parameters())
    model.unused = nn.Parameter(torch.zeros(size // 8).double(), requires_grad=False)
    return model


def checked_passes(count, weight_bytes=8 << 20, **options):
    """The size of each pass of a call, whose result must be right."""
    (model, data), passes = regression(3, count), Passes()
    found = gf.self_influence(
        enlarged(model, weight_bytes), data, forward=passes, **SQUARED, **options
    )
    assert_close(found, rows(model, data).square().sum(1) / count, 1e-12)
    return passes.sizes


def after(size, sizes):
    return sizes[sizes.index(size) + 1 :]


@pytest.mark.parametrize(("more", "again"), [(0, [8, 7, 1]), (8, [4, 1])])
def test_every_output_is_checked_up_to_16_mib(more, again):
    """That takes two passes, each of the weights and 128 KiB, and the 128 bytes of the outputs."""
    assert after(16, checked_passes(16, (8 << 20) - (128 << 10) - 64 + more)) == again


@pytest.mark.parametrize(("count", "again"), [(124, 31), (128, 32), (129, 32)])
def test_a_quarter_of_a_large_batch_is_checked_up_to_32(count, again):
    assert after(count, checked_passes(count)) == [again, 1]


@pytest.mark.parametrize("batches", around(8, 40, 168))
def test_the_batches_of_a_large_call_that_are_checked(batches):
    sizes = checked_passes(12 * batches, batch_size=12)
    checked = [sizes[:place].count(12) for place, size in enumerate(sizes) if size == 3]
    assert checked == [number for number in (1, 9, 41, 169) if number <= batches]


@pytest.mark.parametrize(("may_mix", "most"), [(False, 3), (True, 67)])
@pytest.mark.parametrize("more", [-1, 0, 1])
def test_three_gradients_are_checked_and_64_more_if_examples_may_mix(may_mix, most, more):
    model, data = regression(3, count := most + more)

    def forward(model, x):
        return model(x.new_tensor(x.tolist()) if may_mix else x)

    with watching(GradientCheck, "run", lambda *args: len(args[4])) as compared:
        found = gf.self_influence(model, data, forward=forward, **SQUARED)
    assert_close(found, rows(model, data).square().sum(1) / count, 1e-12)
    assert sum(compared) == min(count, most)


@pytest.mark.parametrize(("count", "largest"), [(64, 64), (65, 33)])
def test_the_search_for_an_example_that_reaches_a_parameter(count, largest):
    (model, (x, y)), sizes = regression(3, count), []

    def routed(model, x):
        sizes.append(len(x))
        output, chosen = torch.zeros_like(x[:, :1]), (x[:, 0] > 9).nonzero()[:, 0]
        return output.index_add(0, chosen, model(x[chosen])) if len(chosen) else output

    with pytest.raises(ValueError, match="no gradient"):
        gf.self_influence(model, (x, y), forward=routed, **SQUARED)
    assert max(sizes) == largest
    x[-2, 0] = 10
    found = gf.self_influence(model, (x, y), forward=routed, **SQUARED)
    assert_close(found, rows(model, (x, y)).square().sum(1) * (x[:, 0] > 9) / count, 1e-12)


@pytest.mark.parametrize(("usual", "odd"), [(6, 4), (4, 6), (6, 5)])
@pytest.mark.parametrize(("place", "count"), [(63, 66), (64, 66), (128, 130)])
def test_one_example_of_another_length_is_found_also_past_the_first_64(place, count, usual, odd):
    """The loss would read the padding, and the model is too large to have every output checked."""
    model = zoo.Net(lambda net, x, ends: net.head(x[:, : ends.max()]), head=nn.Linear(2, 1, False))
    model = enlarged(model.double())
    lengths = torch.full((count,), usual).index_fill(0, torch.tensor(place), odd)
    is_real = (torch.arange(6) < lengths[:, None])[..., None]
    x, y = torch.randn(count, 6, 2).double(), torch.randn(count, 6, 1).double() * is_real
    gradients = (2 * (model.head(x) - y).detach() * is_real * x).sum(1) / lengths[:, None]
    found = gf.gradient_gram(model, ((x, lengths), y), loss=F.mse_loss)
    assert_close(found, gradients @ gradients.T, 1e-12)


@pytest.mark.parametrize("count", around(64))
@pytest.mark.parametrize("is_streamed", [False, True])
def test_the_search_for_another_length_may_find_none(count, is_streamed):
    model, x = nn.Linear(1024, 1, bias=False).double(), torch.randn(count, 2, 1024).double()
    y = torch.randn(count, 2, 1).double()
    options = SQUARED | {"batch_size": 1, "max_memory": "1MiB"}
    found = gf.self_influence(model, Stream(x, y) if is_streamed else (x, y), **options)
    assert_close(found, rows(model, (x, y)).mean(1).square().sum(1) / count, 1e-12)


def test_a_stored_copy_of_an_unused_weight_is_recognized_from_16_values():
    def found_and_expected(width):
        model, data = regression(width, 4)
        model.spare = nn.Parameter(torch.randn(width).double())
        model.register_buffer("copy", 2 * model.spare.detach())
        found = gf.self_influence(model, data, forward=lambda m, x: m(x + m.copy), **SQUARED)
        return found, rows(model, (data[0] + model.copy, data[1])).square().sum(1) / 4

    assert_close(*found_and_expected(15), 1e-12)
    with pytest.raises(ValueError, match="resembles it"):
        found_and_expected(16)


class Stream(IterableDataset):
    """Notes how far each pass gets."""

    def __init__(self, x, y, shuffles=False, noise=0):
        self.x, self.y, self.shuffles, self.noise, self.passes = x, y, shuffles, noise, []

    def __iter__(self):
        self.passes.append(0)
        for row in torch.randperm(len(self.x)) if self.shuffles else range(len(self.x)):
            self.passes[-1] += 1
            yield self.x[row, None] + self.noise * torch.randn(self.x.shape[-1]), self.y[row, None]


@pytest.mark.parametrize("count", around(8, 64))
def test_the_examples_that_show_an_iterable_to_shuffle(count):
    """The first 64 are compared. Up to 8 might agree by chance, and are compared twice."""
    model, data = regression(3, count)
    found = gf.self_influence(model, stream := Stream(*data), **SQUARED)
    assert_close(found, rows(model, data).square().sum(1) / count, 1e-12)
    assert stream.passes == [count] + [min(count, 64)] * (2 if count == 8 else 1)
    with pytest.raises(ValueError, match="another order"):
        gf.self_influence(model, Stream(*data, shuffles=True), **SQUARED)


def test_every_value_up_to_512_tells_augmented_examples_apart():
    """The even places hold only noise, and of 513 values only those are compared."""

    def found_and_expected(width):
        (model, (x, y)), is_odd = regression(width, 20), torch.arange(width) % 2
        data = x * is_odd, torch.ones_like(y)
        found = gf.self_influence(model, Stream(*data, noise=1e-9 * (1 - is_odd)), **SQUARED)
        return found, rows(model, data).square().sum(1) / 20

    assert_close(*found_and_expected(512), 1e-7)
    with pytest.raises(ValueError, match="too changed to tell"):
        found_and_expected(513)


@pytest.mark.parametrize("place", around(7))
def test_data_that_does_not_fit_is_refused_at_once_if_one_of_its_first_8_changes(place):
    data = Drifting(200, 1024, place)
    with pytest.raises(ValueError, match="same examples twice"):
        gf.self_influence(nn.Linear(1024, 2), data, curvature="identity", max_memory="1MiB")
    assert (len(data.read) == 200) == (place == 8)


@pytest.mark.parametrize("place", [0, 65])
def test_training_refuses_a_generator_of_its_own_in_any_example(place):
    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1, "batch_size": 66}
    data, test, model = (
        Drifting(66, 2, place),
        (torch.ones(1, 2), torch.tensor([0])),
        nn.Linear(2, 2),
    )
    with pytest.raises(ValueError, match="of its own"):
        gf.retrain(model, data, test, torch.ones(1, 66), **recipe)


def signature(model, data, loss=None, forward=None):
    def sign(context):
        return signed(context, context.read(data, "train"), Scalar("loss", loss), True)

    return run_call(model, Options(forward, max_memory="8GiB"), sign).values


def drawn(count, most):
    """Which examples a signature samples. Stored files depend on that."""
    return torch.from_numpy(np.random.RandomState(0).permutation(count) < most)


@pytest.mark.parametrize("count", around(32))
def test_a_signature_has_the_losses_of_32_examples(count):
    model, (x, y) = regression(3, count)
    found = signature(model, (x, y), F.mse_loss)[signatures.LOSSES]
    assert len(found) == 32
    assert found == pytest.approx((model(x) - y).square()[drawn(count, 32), 0].tolist(), rel=1e-5)


class Scaled(nn.Linear):
    """No setting shows `factor`, and it spares the inputs that a signature makes up."""

    factor = staticmethod(lambda x: 1)

    def forward(self, x):
        Scaled.sizes.append(len(x))
        return super().forward(x) * Scaled.factor(x)


@pytest.mark.parametrize("count", around(1024))
def test_up_to_1024_examples_a_curvature_is_checked_on_the_pass_itself(count, monkeypatch):
    model, (x, y) = Scaled(3, 2), zoo.labelled(count, 3)
    model, y = model.to(x.dtype), y % 2
    monkeypatch.setattr(Scaled, "sizes", [], raising=False)
    curvature = gf.fit_curvature(model, (x, y))
    with watching(signing, "_on_sample", lambda *args, **_: len(args[1])) as samples:
        gf.self_influence(model, (x, y), curvature=curvature)
    assert len(samples) == (count > 1024)
    real = x[drawn(count, 32), 0]
    monkeypatch.setattr(Scaled, "factor", lambda x: 1 + torch.isin(x[:, :1], real[1:].to(x)))
    Scaled.sizes.clear()
    with pytest.raises(ValueError, match="fitted with another loss or forward pass"):
        gf.self_influence(model, (x, y), curvature=curvature)
    assert (max(Scaled.sizes) > 64) == (count <= 1024)


@pytest.mark.parametrize(
    ("classes", "batch", "targets"),
    [(64, 64, 64), (65, 33, 65), (1024, 64, 1024), (1025, 64, 1023)],
)
def test_a_signature_has_1024_classes_in_batches_of_64_and_a_million_outputs(
    classes, batch, targets
):
    model, passes = nn.Linear(2, classes).double(), Passes()
    x, y = torch.randn(classes, 2).double(), torch.arange(classes)
    y = y.roll(1 + int(drawn(classes, 32).int().argmin()))  # the last class is not drawn by chance
    found = signature(model, (x, y), forward=passes)
    losses = F.cross_entropy(model(x), y, reduction="none")[y < 1024]
    assert found[signatures.LOSSES] == pytest.approx(losses.tolist(), rel=1e-5)
    assert (max(passes.sizes), len(found[signatures.TARGET_LOSSES])) == (batch, targets)


@pytest.mark.parametrize("highest", around(1025))
def test_a_signature_tries_a_loss_on_the_labels_up_to_1024_and_the_highest(highest):
    def loss(output, labels):
        return (0 * output[:, 0] + labels).mean()

    model, (x, _) = regression(3, highest + 1)
    found = signature(model, (x, torch.arange(highest + 1)), loss)[signatures.TARGET_LOSSES]
    assert sorted(found) == [*range(1025), highest]


@pytest.mark.parametrize(("outputs", "step"), [(256, 1), (257, 2)])
def test_a_signature_has_256_values_of_an_output(outputs, step):
    model = nn.Linear(2, outputs)
    model.weight.data, model.bias.data = 0 * model.weight, torch.arange(outputs).float()
    found = signature(model, zoo.labelled(3, 2))[signatures.OUTPUTS]
    assert found == list(range(0, outputs, step))


@pytest.mark.parametrize("count", around(4096))
def test_made_up_inputs_span_the_range_of_4096_examples(count):
    (model, (x, y)), passes = regression(8, count), Passes()
    x[~drawn(count, count - 1)] = 64
    signature(model, (x, y), F.mse_loss, passes)
    values = torch.cat(passes.inputs)
    assert (values[values != 64].max() > 32) == (count == 4096)
