import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gengap_fast import active_backend, gradient_gram, kernelized_similarity
from tests import zoo
from tests.gradients.exactness import parameter_grams
from tests.oracles import as_float64, assert_close, gram_of, loop_gradients, loop_gram, margin


def assert_matches_the_loop(model, x, y, device, tolerance):
    expected = loop_gradients(model, x, y)
    model, data = model.to(device), (x, y)
    for name, gram in parameter_grams(model, data, expected):
        assert_close(gram, expected[name] @ expected[name].T, tolerance)
    assert_close(gradient_gram(model, data), gram_of(expected), tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("build", "shape"), [(zoo.mlp, (6,)), (zoo.cnn, (2, 8, 8))])
def test_parameter_by_parameter(device, build, shape, dtype, tolerance):
    assert_matches_the_loop(build().to(dtype), *zoo.labelled(7, *shape), device, tolerance)


@pytest.mark.slow
def test_resnet18_parameter_by_parameter(device):
    from torchvision.models import resnet18

    model = zoo.with_statistics(resnet18(num_classes=3)).double()
    if active_backend(device) == "triton" and device == "cpu":
        # The interpreter pays for each weight, so it gets one layer of each geometry.
        blocks = "layer1.0.conv1", "layer2.0.conv1", "layer2.0.downsample", "layer4.0.downsample"
        for name, parameter in model.named_parameters():
            parameter.requires_grad = name.startswith(("conv1", "bn1", *blocks, "fc"))
    assert_matches_the_loop(model, *zoo.labelled(3, 3, 24, 24), device, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_resnet18_in_float32_against_other_data(memory_format):
    from torchvision.models import resnet18

    model = zoo.with_statistics(resnet18(num_classes=3)).to(memory_format=memory_format)
    data, other = zoo.labelled(5, 3, 64, 64), zoo.labelled(2, 3, 48, 40)
    expected = gram_of(loop_gradients(model, *data), loop_gradients(model, *other))
    assert_close(gradient_gram(model, data, other), expected, 1e-4)


def test_a_tile_of_several_strips_is_mirrored_whole():
    x = torch.randn(530, 3, dtype=torch.float64)
    assert_close(gradient_gram(nn.Linear(3, 1).double(), x, of="output"), x @ x.T + 1, 1e-14)


def test_the_result_is_symmetric_repeatable_and_free_of_autograd():
    model, data = zoo.cnn(), zoo.labelled(40, 2, 8, 8)
    gram = gradient_gram(model, data)
    assert (gram.dtype, gram.requires_grad) == (torch.float32, False)
    assert torch.equal(gram, gram.T)
    assert torch.equal(gram, gradient_gram(model, data))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_gives_float32(dtype):
    model, (x, y) = zoo.mlp().to(dtype), zoo.labelled(70, 6)
    gram = gradient_gram(model, (x, y))
    assert gram.dtype == torch.float32
    assert_close(gram, loop_gram(model, x.to(dtype), y), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    "limits", [{"batch_size": 1}, {"batch_size": 4}, {"max_memory": "60kB"}, {"max_memory": 25_000}]
)
def test_batches_and_tiles_change_nothing(limits):
    model, data, other = zoo.cnn().double(), zoo.labelled(21, 2, 8, 8), zoo.labelled(9, 2, 8, 8)
    left, right = loop_gradients(model, *data), loop_gradients(model, *other)
    assert_close(gradient_gram(model, data, **limits), gram_of(left), 1e-12)
    assert_close(gradient_gram(model, data, other, **limits), gram_of(left, right), 1e-12)
    assert_close(gradient_gram(model, other, data, **limits), gram_of(right, left), 1e-12)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            stored = result.untyped_storage().nbytes() // result.element_size()
            self.elements = max(self.elements, stored)
        return result


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(512, 512), (512,)),
        (nn.Linear(512, 512), (3, 512)),
        (nn.Conv2d(128, 256, 3, padding=1), (128, 2, 2)),
        # Its gradients are formed, a block at a time.
        (nn.Conv2d(128, 256, 3, padding=1), (128, 12, 12)),
    ],
)
@pytest.mark.real_device("a dispatch mode")
def test_no_array_of_examples_by_parameters(layer, shape):
    model = nn.Sequential(layer, nn.Flatten(), nn.AdaptiveAvgPool1d(3))
    data = zoo.labelled(48, *shape)
    with LargestTensor() as largest:
        gram = gradient_gram(model, data)
    assert largest.elements <= 48 * layer.weight.numel() / 4
    assert_close(gram, loop_gram(model, *data), 1e-5)


@pytest.mark.parametrize(
    ("of", "scalar"),
    [
        ("logit", lambda output, y: output[0, y[0]]),
        ("margin", margin),
        (1, lambda output, y: output[0, 1]),
        (-1, lambda output, y: output[0, 2]),
        (lambda out, y: out.square().sum(1) * y, lambda out, y: out.square().sum() * y),
    ],
)
def test_each_scalar(of, scalar):
    model, (x, y) = zoo.mlp().double(), zoo.labelled(7, 6)
    assert_close(gradient_gram(model, (x, y), of=of), loop_gram(model, x, y, scalar=scalar), 1e-12)


def jacobians(model, x):
    """`[examples, outputs, parameters]`."""
    count = model.eval()(x[:1].double()).numel()
    rows = [loop_gradients(model, x, x, lambda out, _, c=c: out.flatten()[c]) for c in range(count)]
    return torch.stack([torch.cat(list(row.values()), 1) for row in rows], 1)


@pytest.mark.slow
@pytest.mark.parametrize("limits", [{}, {"batch_size": 2, "max_memory": "300kB"}])
@pytest.mark.parametrize("outputs", [(1,), (3,), (6, 3)])
def test_the_whole_tangent_kernel_and_its_trace(outputs, limits):
    head = nn.Linear(3, math.prod(outputs)), nn.Unflatten(1, outputs)
    model = nn.Sequential(zoo.cnn(), nn.Tanh(), *head).double()
    # Under the limits, the widest output's tiles are so small that three examples make several.
    count = 3 if limits and len(outputs) > 1 else 7
    x, other = torch.randn(count, 2, 8, 8), torch.randn(min(count - 1, 3), 2, 8, 8)
    for right in (x, other):
        expected = torch.einsum("icp,jdp->ijcd", jacobians(model, x), jacobians(model, right))
        assert_close(gradient_gram(model, x, right, of="all", **limits), expected, 1e-12)
        trace = expected.diagonal(0, 2, 3).sum(2)
        assert_close(gradient_gram(model, x, right, of="trace", **limits), trace, 1e-12)


def test_the_tangent_kernel_needs_one_number_of_outputs():
    with pytest.raises(ValueError, match="6 outputs for example 0 of other, and 4"):
        gradient_gram(nn.Linear(1, 2), torch.ones(3, 2, 1), torch.ones(3, 3, 1), of="trace")


MEASURE_MEMORY = """
import sys, torch
from benchmarks import timing, workloads
from gengap_fast import gradient_gram

torch.set_num_threads(1)
model, few, data = workloads.classifier_with_data(workloads.cnn, [8, int(sys.argv[1])], "cpu")
gradient_gram(model, few)
run = lambda: gradient_gram(model, data, max_memory=int(sys.argv[2]))
peak, gram = timing.with_peak_memory(run, torch.device("cpu"))
print(peak - gram.nbytes)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_working_memory_stays_within_max_memory():
    limit, root = 64 << 20, Path(__file__).parents[2]
    command = [sys.executable, "-c", MEASURE_MEMORY, "500", str(limit)]
    assert limit / 8 < int(subprocess.check_output(command, cwd=root)) <= limit


def test_the_similarity_is_the_limit_of_a_real_step(device):
    model, (x, y) = zoo.cnn().double(), zoo.labelled(4, 2, 8, 8)
    x, rate, expected = x.double(), 1e-7, torch.empty(4, 4, dtype=torch.float64)

    def margins(network):
        return torch.stack([margin(network(x[j, None]), y[j, None]) for j in range(4)]).detach()

    before = margins(as_float64(model))
    for i in range(4):
        stepped = as_float64(model)
        F.cross_entropy(stepped(x[i, None]), y[i, None]).backward()
        torch.optim.SGD(stepped.parameters(), rate).step()
        expected[i] = (before - margins(stepped)) / (rate * -torch.sigmoid(-before[i]))
    assert_close(kernelized_similarity(model.to(device), (x, y)), expected, 1e-5)


def test_without_targets_the_class_is_the_predicted_one():
    model, (x, _) = zoo.mlp().double(), zoo.labelled(9, 6)
    x = 5 * x.double()
    assert_close(
        kernelized_similarity(model, x),
        loop_gram(model, x, model(x).argmax(1), scalar=margin),
        1e-12,
    )


def test_the_margin_carries_the_sign_of_the_label():
    one = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    two = zoo.Net(lambda net, x: F.pad(net.one(x), (1, 0)), one=one)
    x, y = torch.randn(6, 4), torch.tensor([0, 1, 1, 0, 1, 0])
    signs = (2 * y - 1)[:, None] * (2 * y - 1)
    of_output = loop_gram(one, x, y, scalar=lambda output, _: output)
    assert_close(kernelized_similarity(one, (x, y)), of_output, 1e-12)
    assert_close(kernelized_similarity(two, (x, y)), signs * of_output, 1e-12)


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (torch.tensor([0, 1, 3]), {}, "label 3 of example 2 of data is out of range"),
        (torch.tensor([0, -1, 2]), {"of": "margin"}, "label -1 of example 1"),
        (torch.tensor([0, 7, 2]), {"loss": nn.CrossEntropyLoss()}, "label 7 of example 1"),
        (torch.tensor([0, 7, 2]), {"loss": lambda o, t: F.cross_entropy(o, t)}, "example 1"),
        (torch.ones(3), {}, "no default loss.*loss="),
        (torch.ones(3, 2).long(), {}, r"Labels of shape \(\d, 2\) do not fit"),
        (torch.ones(3, 3), {"loss": nn.MSELoss(reduction="none")}, "one value for each example"),
        (torch.eye(3).long(), {}, "one-hot"),
        (torch.ones(3, 3), {"loss": lambda o, t: (o * torch.rand_like(o)).sum()}, "each time"),
        (torch.ones(3, 3), {"loss": nn.MSELoss}, "an instance"),
        (torch.ones(3), {"of": "logit"}, "needs integer labels"),
        (None, {}, "no targets"),
        (None, {"loss": F.cross_entropy}, "no targets"),
        (None, {"of": "output"}, "this one has 3"),
        (None, {"of": 3}, "of=3 is out of range"),
        (None, {"of": "logits"}, "of is 'logits'"),
        (None, {"of": 0, "params": "fc*"}, r"'fc\*' in params= matches nothing"),
        (None, {"of": 0, "batch_size": 0}, "batch_size must be at least 1"),
        (None, {"of": 0, "max_memory": "lots"}, "max_memory is 'lots'"),
        (None, {"of": 0, "max_memory": 100}, "One example needs about.*Raise max_memory"),
        (None, {"of": 0, "forward": lambda m, x: (m(x),)}, "returned a tuple.*forward="),
        (None, {"of": 0, "forward": lambda m, x: m(x).sum(0, True)}, "2 examples into an output"),
        (None, {"of": 0, "forward": lambda m, x: m(x).detach()}, "no gradient"),
    ],
)
def test_bad_arguments(targets, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradient_gram(zoo.mlp(), (torch.randn(3, 6), targets), **options)


def test_regression_on_several_outputs_must_name_its_scalar():
    with pytest.raises(ValueError, match="name the scalar"):
        kernelized_similarity(zoo.mlp(), (torch.randn(3, 6), torch.randn(3, 3)))


@pytest.mark.parametrize("position", [0, 5, 10, 20])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_names_its_example(position, bad):
    good, (x, y) = zoo.labelled(4, 6), zoo.labelled(21, 6)
    x[position, 0] = bad
    with pytest.raises(ValueError, match=f"not finite for example {position} of other"):
        gradient_gram(zoo.mlp(), good, (x, y), batch_size=4)


def test_a_product_that_overflows_names_its_examples():
    x = torch.tensor([[1.0], [1e25]])
    with pytest.raises(ValueError, match=r"example 1 of data and example 1 of data.*double"):
        gradient_gram(nn.Linear(1, 1), x, of="output")


def test_a_result_too_large_is_refused_before_any_work():
    model = zoo.Net(lambda net, x: pytest.fail("the model ran"), a=nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"\[4000000, 4000000\].*58.2 TiB.*sample"):
        gradient_gram(model, torch.ones(1, 1).expand(4_000_000, 1), of="output")


def test_progress_shows_only_when_asked_for_outside_a_terminal(capsys):
    for progress in (None, False, True):
        gradient_gram(zoo.mlp(), zoo.labelled(3, 6), progress=progress)
        assert ("Gram matrix" in capsys.readouterr().err) == bool(progress)
