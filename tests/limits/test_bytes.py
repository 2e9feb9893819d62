"""Each number of bytes at which a call cuts its work, from both sides, with no limit patched."""

import hashlib
import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gengap_fast as gf
from gengap_fast import kernels
from gengap_fast.common.digests import digest
from gengap_fast.data import made_up
from gengap_fast.data.fingerprints import RunDigest
from gengap_fast.data.reading import read_examples
from gengap_fast.experiments.twin_readings import StepWatch
from gengap_fast.index.building import IndexSettings, _shards
from tests import zoo
from tests.limits.problems import Passes, around, regression, rows, watching
from tests.oracles import assert_close, layer_distance, loop_gram
from tests.retraining import loops

# So much that no share of it is what cuts the work.
AMPLE = {"max_memory": "8GiB"}
SQUARED = {"curvature": "identity", "loss": F.mse_loss, **AMPLE}
on_a_cpu = pytest.mark.host_only("the limit is a CPU's")


@on_a_cpu
@pytest.mark.parametrize(("width", "most"), [(3, 2048), (1 << 15, 102), (1 << 18, 16)])
@pytest.mark.parametrize("more", [0, 1])
def test_a_batch_takes_128_mib_and_has_16_to_2048_examples(width, most, more):
    """An example takes five times the bytes of its inputs: here 120, 1.25 MiB and 10 MiB."""
    (model, data), passes = regression(width, count := most + more), Passes()
    found = gf.self_influence(model, data, forward=passes, **SQUARED)
    assert_close(found, rows(model, data).square().sum(1) / count, 1e-12)
    assert max(passes.sizes) == (most // 2 + 1 if more else most)


@on_a_cpu
@pytest.mark.parametrize(("outputs", "blocks"), [(128, [128]), (129, [128, 1])])
def test_gradients_are_formed_16_mib_at_a_time(outputs, blocks):
    """For 16 examples of 1,024 inputs, each output takes 128 KiB."""
    layer, data = nn.Linear(1024, outputs, bias=False), zoo.labelled(16, 48, 1024)
    model = zoo.Net(lambda net, x: net.layer(x).tanh().mean(1), layer=layer).double()
    with watching(kernels, "dense_gram", lambda out, left, *_, **__: left[0].numel()) as sizes:
        found = gf.gradient_gram(model, data, **AMPLE)
    assert_close(found, loop_gram(model, *data), 1e-12)
    assert sizes == [1024 * block for block in blocks]


@on_a_cpu
@pytest.mark.parametrize(("count", "blocks"), [(8, [8]), (9, [8, 1])])
def test_sketches_are_made_2_mib_at_a_time(count, blocks, tmp_path, set_threads):
    """One has 32,768 values of 8 bytes. Its signs give a cosine to about 1/√32,768."""
    set_threads(1)
    model, train = regression(500, count)
    with watching(kernels, "sketch_gradients", lambda buckets, *_: len(buckets)) as sizes:
        index = gf.build_index(model, train, tmp_path, **SQUARED)
        found = index.scores(train, **AMPLE)
    assert sizes[: len(blocks)] == sizes[-len(blocks) :] == blocks
    lengths = rows(model, train).norm(dim=1)
    errors = (
        (count * found - rows(model, train) @ rows(model, train).T) / lengths / lengths[:, None]
    )
    assert errors.abs().max() < 5 / math.sqrt(32_768)


@pytest.mark.parametrize(("each", "shards"), [(8192, 32), (8447, 32), (8448, 33)])
def test_a_32nd_of_an_index_is_a_shard_up_to_32_mib(each, shards):
    """Only the cuts, as such an index takes 1 GiB. 8,448 × 32 examples fill 33 shards of 32 MiB."""
    spans = _shards(32 * each, IndexSettings(4096, 0, None, False, False), 8 << 30)
    size = 32 * each // shards
    assert spans == [range(size * k, size * (k + 1)) for k in range(shards)]


@pytest.mark.parametrize(("count", "sizes"), [(512, [512]), (513, [256, 257])])
def test_a_normalized_network_runs_on_64_mib_at_a_time(count, sizes):
    """Each of an example's 4,096 activations counts as 32 bytes."""
    first, last = nn.Linear(2, 4096, bias=False), nn.Linear(4096, 3, bias=False)
    model, (x, y), passes = (
        nn.Sequential(first, nn.ReLU(), last).double(),
        zoo.labelled(count, 2),
        Passes(),
    )
    found = gf.normalized_loss(model, (x.double(), y), alpha=9, forward=passes)
    scale = 81 / first.weight.norm() / last.weight.norm()
    assert_close(found, F.cross_entropy(scale * model(x.double()), y).detach(), 1e-12)
    assert [size for size in passes.sizes if size > 16] == sizes


@pytest.mark.parametrize(("outputs", "tried"), [(8192, 64), (8193, 62)])
def test_a_loss_is_tried_on_32_mib(outputs, tried):
    """An output counts eight times, so 64 of 64 KiB fit. The trial has each example twice."""
    model, sizes = nn.Linear(2, outputs, bias=False).double(), []
    x, y = torch.randn(32, 2).double(), torch.randn(32, 1).double()

    def loss(output, target):
        sizes.append(len(output))
        return (output - target).square().sum(1).mean()

    slopes = 2 * (model(x) - y).detach()
    found = gf.gradient_gram(model, (x, y), loss=loss, **AMPLE)
    assert_close(found, (slopes @ slopes.T) * (x @ x.T), 1e-12)
    assert max(sizes) == tried
    with pytest.raises(ValueError, match="couples the examples"):
        gf.gradient_gram(model, (x, y), loss=lambda o, t: loss(o - o.mean(0), t), **AMPLE)


@pytest.mark.parametrize(("count", "sizes"), [(64, {64}), (65, {32, 33})])
def test_ranges_are_read_4_mib_at_a_time(count, sizes):
    """An example has 64 KiB. The first and the last hold the extremes."""
    _, (x, y) = regression(8191, count)
    x[0, 0], x[-1, -1], y[0], y[-1] = -64, 96, 48, -32
    with watching(made_up, "_extremes", len) as read:
        found = made_up.described(read_examples((x, y), "train"))
    assert (found["inputs"][1][-1], found["targets"][1][-1]) == ([-64, 96], [-32, 48])
    assert set(read) == sizes


def sha256(tensor):
    head = json.dumps([str(tensor.dtype), list(tensor.shape)]).encode()
    return hashlib.sha256(head + tensor.numpy().tobytes()).hexdigest()[:32]


@pytest.mark.parametrize(("count", "sizes"), [(64, [64]), (65, [32, 33])])
def test_a_fingerprint_reads_4_mib_at_a_time(count, sizes):
    _, data = regression(8191, count)
    with watching(RunDigest, "add", lambda _, batch: len(batch)) as read:
        found = read_examples(data, "train").fingerprint()
    expected = hashlib.sha256(json.dumps(list(map(sha256, data))).encode()).hexdigest()[:32]
    assert (found, read) == (f"{count} examples, {expected}", sizes)


@pytest.mark.parametrize("shape", [(1024, 1024), (1025, 1024), (1, (1 << 20) + 1)])
def test_a_tensor_is_hashed_a_million_values_at_a_time(shape):
    tensor = torch.randn(shape)
    assert digest([tensor]) == sha256(tensor)


@pytest.mark.parametrize(
    ("width", "runs", "together"),
    [
        (2, 2, 1),
        (2, 3, 3),
        pytest.param(174_762, 8, 8, marks=on_a_cpu, id="8 MiB each, 64 in all"),
        pytest.param(174_762, 9, 5, marks=on_a_cpu, id="over 64 MiB in all"),
        pytest.param(174_763, 8, 1, marks=on_a_cpu, id="over 8 MiB each"),
    ],
)
def test_the_bytes_of_runs_that_train_together(width, runs, together):
    """A step on one example takes 48 bytes for each weight, and a few more."""
    (model, data), keep, counts = regression(width, 2), torch.rand(runs, 2), []

    def optimizer(parameters):
        (weight,) = parameters
        made = torch.optim.SGD([weight], 0.1 / width)
        made.register_step_post_hook(lambda *_: counts.append(weight.numel() // width))
        return made

    def losses(output, target):
        return (output - target).square()[:, 0]

    recipe = {"optimizer": optimizer, "epochs": 1, "batch_size": 1, "seed": 0}
    found = gf.retrain(model, data, data, keep, loss=F.mse_loss, control=False, **recipe, **AMPLE)
    assert max(counts) == together
    expected = loops.plain_values(model, data, data, keep, losses, loss=losses, **recipe)
    assert_close(found.values, expected, 1e-10)


@pytest.mark.parametrize("worst_step", [0, 4])
@pytest.mark.parametrize(("classes", "kept"), [(4096, [5]), (4097, [4, 1])])
def test_twins_keep_a_million_logits(classes, kept, worst_step):
    """Four steps of 64 examples have 2²⁰ logits. One step's are spoiled, so its loss is largest."""
    model, steps = nn.Linear(2, classes).double(), {}
    data = torch.randn(320, 2).double(), torch.zeros(320, dtype=torch.long)

    def forward(twin, x):
        logits = twin(x)
        if twin.training:
            own = steps.setdefault(twin, [])
            logits = logits - 30 * (len(own) == worst_step) * F.one_hot(data[1][0], classes).to(x)
            own.append(logits.detach())
        return logits

    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 1, "batch_size": 64}
    with watching(StepWatch, "_reduce_losses", lambda watch: len(watch._logits)) as reduced:
        found = gf.twin_runs(model, data, (data[0][:2] + 1, data[1][:2]), forward=forward, **recipe)
    assert reduced == kept
    bits = F.cross_entropy(torch.cat(next(iter(steps.values()))).cpu(), data[1], reduction="none")
    expected = bits.max().item() / math.log(2)
    assert found.euclidean_bound.terms["max_loss"] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("size", around(1 << 17))
def test_a_checkpoints_checksum_reads_512_kib_at_a_time(size, tmp_path):
    a, b, path = torch.randn(1, size), torch.randn(1, size), tmp_path / "a.pt"
    torch.save({"w": a}, path)
    assert_close(gf.layer_angle_distance(path, {"w": b}), layer_distance(a, b), 1e-7)
    stored = bytearray(path.read_bytes())
    stored[stored.index(a.numpy().tobytes()) + a.nbytes - 4] ^= 1
    path.write_bytes(stored)
    with pytest.raises(ValueError, match="damaged"):
        gf.layer_angle_distance(path, {"w": b})


@pytest.mark.slow
def test_a_safetensors_header_has_up_to_100_mb(tmp_path):
    a, b, path = torch.randn(2, 2), torch.randn(2, 2), tmp_path / "a.safetensors"
    header = json.dumps({"w": {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}}).encode()

    def distance(size):
        path.write_bytes(size.to_bytes(8, "little") + header.ljust(size) + a.numpy().tobytes())
        try:
            return gf.layer_angle_distance(path, {"w": b})
        finally:
            path.unlink()

    assert_close(distance(100_000_000), layer_distance(a, b), 1e-7)
    with pytest.raises(ValueError, match="header is longer"):
        distance(100_000_001)
