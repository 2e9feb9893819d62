"""The index: its build and a question on a language model, its scan, and its size."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import gengap_fast as gf
from benchmarks import targets, workloads
from benchmarks.report import Bytes, Ratio, Seconds, Share
from benchmarks.test_targets import cost_in_passes
from benchmarks.timing import interleaved, timed, with_peak_memory
from gengap_fast import kernels
from gengap_fast.index import folder
from gengap_fast.index.shards import Stored
from gengap_fast.storage.records import Record

BYTES = 4096


def test_a_build(board, tmp_path):
    model, train, _ = targets.language("LoRA transformer", board.device)
    options, numbers = (
        {"curvature": gf.fit_curvature(model, train), "progress": False},
        itertools.count(),
    )
    job = targets.Job(
        lambda: gf.build_index(model, train, tmp_path / str(next(numbers)), **options),
        targets.training_pass(model, train),
        lambda index: index.self_influence,
    )
    board.add("Building an index", "LoRA transformer", {**cost_in_passes(board, job), "target": 2})


@pytest.mark.usefixtures("slow")
def test_a_question(board, tmp_path):
    model, *_ = targets.language("LoRA transformer", board.device)
    train = workloads.texts(model, 512, 32)
    question = {name: rows[7:8] for name, rows in train.items()}
    options = {"curvature": gf.fit_curvature(model, train), "progress": False}
    index = gf.build_index(model, train, tmp_path, **options)
    calls = {
        "top_influences": lambda: gf.top_influences(model, train, question, 5, **options),
        "index.top": lambda: index.top(question, 5, progress=False),
        "index.top(train=)": lambda: index.top(question, 5, train=train, progress=False),
    }
    exact, *others = (call() for call in calls.values())
    for found in others:
        assert found.indices[0, 0] == exact.indices[0, 0]
        assert abs(found.scores[0, 0] / exact.scores[0, 0] - 1) < 1e-2
    timings = interleaved(calls, 2, board.device)
    for name, timing in timings.items():
        lead = Ratio(timings["top_influences"].median / timing.median)
        board.add("One question", name, {"time": timing, "speed-up": lead})


def _scan(codes, levels):
    out = torch.zeros(len(codes), len(levels), dtype=torch.float64, device=codes.device)
    kernels.sign_scores(out, codes, levels)
    return out


def test_the_scan(board):
    """Over 512 MiB, which no cache holds."""
    codes = torch.randint(256, (1 << 17, BYTES), dtype=torch.uint8, device=board.device)
    for count in (1, 16):
        levels = torch.randint(-127, 128, (count, 8 * BYTES), dtype=torch.int8, device=board.device)
        with gf.use_backend("reference"):
            expected = _scan(codes[:64], levels)
        assert torch.equal(_scan(codes, levels)[:64], expected)
        calls = {count: lambda levels=levels: _scan(codes, levels)}
        (timing,) = interleaved(calls, 3, board.device).values()
        share = Share(codes.nbytes / timing.median / board.bandwidth)
        name = f"sign_scores, {count} question{'s' * (count > 1)}"
        board.add("The scan", name, {"time": timing, "of the bandwidth": share})


def test_the_scan_beside_faiss(board, pytestconfig):
    """Each gets the same vectors at one bit a value. All must find a planted neighbour first."""
    if not pytestconfig.getoption("--with-peers"):
        pytest.skip("runs with --with-peers")
    faiss = pytest.importorskip("faiss")
    torch.manual_seed(0)
    vectors, size = F.normalize(torch.randn(1 << 14, 8 * BYTES)), 8 * BYTES
    questions = F.normalize(vectors[:16] + 3 * F.normalize(torch.randn(16, size)))
    exact, weights = questions @ vectors.T, 2 ** torch.arange(8, dtype=torch.uint8)[:, None]

    def packed(values):
        return ((values > 0).view(len(values), 8, -1) * weights).sum(1, dtype=torch.uint8)

    codes = torch.cat([packed(part) for part in vectors.split(256)])
    levels = (questions * (127 / questions.abs().amax(1, keepdim=True))).round().to(torch.int8)
    binary, bits = faiss.IndexBinaryFlat(size), packed(questions).numpy()
    binary.add(codes.numpy())
    ways = {
        "ours": lambda m, k: _scan(codes, levels[:m]).T.topk(k).indices,
        "IndexBinaryFlat": lambda m, k: torch.from_numpy(binary.search(bits[:m], k)[1]),
    }
    for name in ("IndexRaBitQ", "IndexRaBitQFastScan"):
        index = getattr(faiss, name)(size, faiss.METRIC_INNER_PRODUCT)
        index.train(torch.zeros(1, size).numpy())
        for part in vectors.split(2048):
            index.add(part.numpy())
        ways[name] = lambda m, k, x=index: torch.from_numpy(x.search(questions[:m].numpy(), k)[1])
    best = exact.topk(100).indices[..., None]
    timings = [
        interleaved({k: lambda x=x, m=m: x(m, 10) for k, x in ways.items()}, 3, torch.device("cpu"))
        for m in (1, 16)
    ]
    for name, way in ways.items():
        found = way(16, 1000)
        cells = {"planted first": Share((found[:, 0] == torch.arange(16)).double().mean())}
        cells["top 100 in 1,000"] = Share((best == found[:, None]).any(2).double().mean())
        for label, own in zip(("1 question", "16 questions"), timings, strict=True):
            cells[f"{label}, over ours"] = Ratio(own[name].median / own["ours"].median)
        board.add("Beside FAISS", name, cells)


def _with_random_shards(path, count):
    """Puts `count` made-up examples in the place of an index's own."""
    fields, shards = folder.FORMAT.read(path / folder.MANIFEST).fields, []
    for rows in torch.arange(count, dtype=torch.int32).split(8192):
        span, ones = range(rows[0], rows[-1] + 1), torch.ones(len(rows))
        signs = torch.randint(-(2**63), 2**63 - 1, (len(rows), BYTES // 8)).view(torch.uint8)
        stored = Stored(signs, ones / 144, ones.double(), rows.clone(), rows.clone())
        folder.FORMAT.write(file := folder.shard_file(path, span), Record({}, stored._asdict()))
        shards.append([span.start, span.stop, folder.FORMAT.mapped(file).checksum])
    folder.FORMAT.write(path / folder.MANIFEST, Record({**fields, "shards": shards}, {}))


@pytest.mark.usefixtures("slow")
def test_a_million_examples(board, tmp_path):
    model, train = workloads.classifier_with_data(lambda: workloads.mlp(64), [64], board.device)
    gf.build_index(model, train, tmp_path).top(train, 1)
    _with_random_shards(tmp_path, count := 1_000_000)
    limit = 256 << 20

    def measured(name, call):
        memory, (seconds, result) = with_peak_memory(
            lambda: timed(call, board.device), board.device
        )
        assert memory is None or memory < limit
        share = Share(count * BYTES / seconds / board.bandwidth)
        cells = {"time": Seconds(seconds), "of the bandwidth": share, "memory": Bytes.of(memory)}
        board.add("A million examples, in 256 MiB", name, cells)
        return result

    index = measured("load_index", lambda: gf.load_index(tmp_path, model, max_memory=limit))
    one, many = ([side[:size] for side in train] for size in (1, 64))
    top = measured("top, 1 question", lambda: index.top(one, 10, progress=False))
    measured("top, 64 questions", lambda: index.top(many, 10, progress=False))
    assert torch.equal(top.scores[0], index.scores(one, progress=False)[:, 0].topk(10).values)
    for file in tmp_path.glob("shard-*"):
        file.unlink()
