"""Each kernel alone, on the shapes of the workloads, as a share of the FMA peak or of bandwidth."""

import torch

from benchmarks import floors
from benchmarks.report import Ratio, Share
from benchmarks.timing import interleaved
from gengap_fast import active_backend, kernels, use_backend
from gengap_fast.kernels import Factor


def _cases(device):
    """A name, the operations that the result needs, the output, and the call that adds to it."""

    def random(*shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=device)

    def sums(rows, columns):
        return torch.zeros(rows, columns, dtype=torch.float64, device=device)

    def convolution(n, channels, q, side):
        patches = random(n, channels, side + 2, side + 2).unfold(2, 3, 1).unfold(3, 3, 1)
        gradients = random(n, q, side, side).permute(0, 2, 3, 1)
        return Factor(patches.permute(0, 2, 3, 1, 4, 5), 2, 3), Factor(gradients, 2, 1)

    def factored(name, a, s):
        (n, t, p), q, out = a.shape, s.shape[2], sums(a.shape[0], a.shape[0])
        operations = n * (n + 1) * t * t * (p + q)
        return name, operations, out, lambda: kernels.factored_gram(out, a, s, a, s, upper=True)

    def formed(name, a, s):
        (n, t, p), q = a.shape, s.shape[2]
        out = random(n, p, q)
        return name, 2 * n * t * p * q, out, lambda: kernels.example_gradients(out, a, s)

    def squared(name, a, s):
        (n, t, p), q = a.shape, s.shape[2]
        out = sums(p, q)
        return name, 2 * n * t * p * q, out, lambda: kernels.squared_gradients(out, a, s)

    def dense(name, n, depth, dtype=torch.float32):
        rows, out = random(n, depth, dtype=dtype), sums(n, n)
        # A vector holds half as many float64 values.
        operations = n * (n + 1) * depth * dtype.itemsize // 4
        return name, operations, out, lambda: kernels.dense_gram(out, rows, rows, upper=True)

    def scores(name, n, m, p, q):
        operands, out = (
            [random(*shape) for shape in ((n, p), (n, q), (m, p), (m, q), (q, p))],
            sums(n, m),
        )
        return name, 2 * n * m * p * q, out, lambda: kernels.pair_scores(out, *operands)

    yield factored(
        "factored_gram, a layer of the MLP", *(Factor(random(512, 1, 512)) for _ in "as")
    )
    yield factored("factored_gram, the last stage of ResNet-18", *convolution(64, 512, 512, 4))
    tokens = Factor(random(16, 64, 768)), Factor(random(16, 64, 50_257))
    yield factored("factored_gram, the head of distilgpt2", *tokens)
    halves = (Factor(factor.values.bfloat16().float()) for factor in tokens)
    yield factored("factored_gram, that head in bfloat16", *halves)
    yield formed("example_gradients, the first layer of the CNN", *convolution(256, 3, 32, 32))
    yield formed("example_gradients, the second layer of the CNN", *convolution(256, 32, 64, 16))
    yield formed("example_gradients, the third stage of ResNet-18", *convolution(64, 256, 64, 8))
    head = Factor(random(16, 32, 50_257)), Factor(random(16, 32, 256))
    yield squared("squared_gradients, the head of the full transformer", *head)
    yield dense("dense_gram, the second layer of the CNN", 256, 18_432)
    yield dense("dense_gram, a block of ResNet-18", 64, 73_728)
    yield dense("dense_gram, a block of distilgpt2", 32, 147_456)
    yield dense("dense_gram, a float64 factor of the CNN", 288, 32_768, torch.float64)
    yield scores("pair_scores, a layer of the MLP", 512, 256, 513, 512)


def on(backend, call):
    """By name, as "auto" leaves most of a GPU's products to the reference."""
    return use_backend(backend)(call)


def _result(out, run):
    out.zero_()
    run()
    # Those with a square output fill only its upper triangle.
    return out.triu() if out.shape == out.shape[:1] * 2 else out.clone()


def test_matrix_kernels(board):
    for name, operations, out, call in _cases(board.device):
        runs = {
            backend: on(backend, call) for backend in (active_backend(board.device), "reference")
        }
        found, expected = (_result(out, run) for run in runs.values())
        assert (found - expected).norm() <= 1e-5 * expected.norm()
        timings = interleaved(runs, 2, board.device)
        timing = timings[active_backend(board.device)]
        lead = Ratio(timings["reference"].median / timing.median)
        # Afresh, as a shared machine's peak drifts.
        share = Share(operations / timing.median / floors.peak_flops(board.device))
        board.add("Kernels", name, {"time": timing, "of the peak": share, "reference/ours": lead})


def test_layer_moments(board):
    for dtype in (torch.float32, torch.bfloat16):
        a, b = torch.randn(2, 64, 1 << 20, device=board.device).to(dtype)
        name = f"layer_moments, {str(dtype).removeprefix('torch.')}"
        calls = {name: lambda a=a, b=b: kernels.layer_moments(list(a), list(b))}
        x, y = a[0].double(), b[0].double()
        expected = torch.stack([x @ x, y @ y, (x - y) @ (x - y)])
        assert torch.allclose(calls[name]()[0], expected, rtol=1e-12)
        (timing,) = interleaved(calls, 2, board.device).values()
        share = Share(2 * a.nbytes / timing.median / board.bandwidth)
        board.add("Reading", name, {"time": timing, "of the bandwidth": share})
