"""The C++ kernels at ragged sizes, strides, alignments and thread counts.

scripts/check_sanitizers.sh runs these too. So each operand ends where its memory ends.
"""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gengap_fast.kernels import Factor, _native, cpu
from tests.oracles import assert_close, folded, signed_sums

TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-14}
# Around the edges of vectors, tiles and blocks.
EDGES = [1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 145, 193, 385, 513, 1025]


@pytest.fixture(params=_native.instruction_sets(), autouse=True)
def _each_build(request, monkeypatch):
    monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)


class Case:
    def __init__(self, random, monkeypatch):
        self.random, self.dtype = random, random.choice(list(TOLERANCE))
        threads = random.choice([1, 2, 3, 5])
        monkeypatch.setattr(cpu, "thread_count", lambda: threads)

    def sizes(self, count, most):
        """Whose product is at most `most`."""
        sizes = []
        for _ in range(count):
            sizes.append(self.random.choice([k for k in EDGES if k * math.prod(sizes) <= most]))
        return self.random.sample(sizes, count)

    def operand(self, *shape, dtype=None):
        random, strides, size = self.random, [0] * len(shape), self.random.choice([1, 1, 1, 2])
        axes = list(range(len(shape)))[::-1]
        for axis in axes if random.random() < 0.5 else random.sample(axes, len(axes)):
            strides[axis], size = size, size * shape[axis] + random.choice([0, 0, 1])
        first = random.randrange(17)
        last = first + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        memory = torch.full((last + 1,), math.nan, dtype=dtype or self.dtype)
        return memory.as_strided(shape, strides, first).copy_(torch.rand(shape) + 0.1)

    def assert_adds(self, run, expected, upper=False):
        out, again = (self.operand(*expected.shape, dtype=torch.float64) for _ in range(2))
        expected = expected + again.copy_(out)
        run(out)
        run(again)
        mask = torch.triu if upper else torch.clone
        assert_close(mask(out), mask(expected), TOLERANCE[self.dtype])
        assert torch.equal(mask(out), mask(again))


randoms = given(random=st.randoms(use_true_random=True))


@randoms
def test_layer_moments(monkeypatch, random):
    case, dtypes = Case(random, monkeypatch), [*TOLERANCE, torch.bfloat16, torch.float16]
    shapes = [case.sizes(random.randint(1, 3), 140_000) for _ in range(3)]
    a, b = ([case.operand(*s, dtype=random.choice(dtypes)) for s in shapes] for _ in range(2))
    pairs = [(x.double(), y.double()) for x, y in zip(a, b, strict=True)]
    expected = torch.stack(
        [torch.stack([t.square().sum() for t in (x, y, x - y)]) for x, y in pairs]
    )
    torch.testing.assert_close(cpu.layer_moments(a, b), expected, rtol=1e-13, atol=0)
    torch.testing.assert_close(cpu.layer_moments(a), expected[:, :1], rtol=1e-13, atol=0)


@randoms
def test_dense_gram(monkeypatch, random):
    case, upper = Case(random, monkeypatch), random.random() < 0.4
    n, m, depth = case.sizes(3, 300_000)
    left = case.operand(min(n, m) if upper else n, depth)
    right = left if upper else case.operand(m, depth)
    expected = left.double() @ right.double().T
    case.assert_adds(lambda out: cpu.dense_gram(out, left, right, upper=upper), expected, upper)


@randoms
def test_factored_gram(monkeypatch, random):
    case, upper, bias = Case(random, monkeypatch), random.random() < 0.4, random.random() < 0.5
    n, m, p = case.sizes(3, 60_000)
    t, u = (random.choice([1, 1, 1, 2, 7, 70, 130, 390]) for _ in range(2))
    n, q = min(n, m) if upper else n, random.choice([k for k in EDGES if k <= p])
    left = [case.operand(-(-n // t), t, k) for k in (p, q)]
    right = left if upper else [case.operand(-(-m // u), u, k) for k in (p, q)]
    pairs = zip(left, right, strict=True)
    a, s = (torch.einsum("itp,jup->itju", x.double(), y.double()) for x, y in pairs)
    factors = [Factor(values) for values in (*left, *right)]
    expected = ((a + bias) * s).sum((1, 3))
    case.assert_adds(
        lambda o: cpu.factored_gram(o, *factors, bias=bias, upper=upper), expected, upper
    )


@randoms
def test_example_gradients(monkeypatch, random):
    case, n = Case(random, monkeypatch), random.randint(1, 3)
    t, p, q = case.sizes(3, 150_000)
    a, s, out = case.operand(n, t, p), case.operand(n, t, q), case.operand(n, p, q)
    cpu.example_gradients(out, Factor(a), Factor(s))
    assert_close(out, a.double().mT @ s.double(), TOLERANCE[case.dtype])


@randoms
def test_squared_gradients(monkeypatch, random):
    case = Case(random, monkeypatch)
    n, t, p, q = case.sizes(4, 300_000)
    a, s = case.operand(n, t, p), case.operand(n, t, q)
    expected = (a.double().mT @ s.double()).square().sum(0)
    case.assert_adds(lambda out: cpu.squared_gradients(out, Factor(a), Factor(s)), expected)


@randoms
def test_dense_gram_of_few_long_rows(monkeypatch, random):
    case, upper = Case(random, monkeypatch), random.random() < 0.4
    (n, m), depth = case.sizes(2, 1000), random.choice([512, 513, 1535, 1536, 1537, 5003])
    left = case.operand(min(n, m) if upper else n, depth).contiguous()
    right = left if upper else case.operand(m, depth).contiguous()
    expected = left.double() @ right.double().T
    case.assert_adds(lambda out: cpu.dense_gram(out, left, right, upper=upper), expected, upper)


@randoms
def test_pair_scores(monkeypatch, random):
    case = Case(random, monkeypatch)
    n, m, p, q = case.sizes(4, 300_000)
    operands = [case.operand(*shape) for shape in ((n, p), (n, q), (m, p), (m, q), (q, p))]
    la, ls, ra, rs, weights = (operand.double() for operand in operands)
    left, right = ls[:, :, None] * la[:, None] * weights, rs[:, :, None] * ra[:, None]
    expected = left.flatten(1) @ right.flatten(1).T
    case.assert_adds(lambda out: cpu.pair_scores(out, *operands), expected)


@randoms
def test_sketch_gradients(monkeypatch, random):
    case = Case(random, monkeypatch)
    n, t, p, q = case.sizes(4, 300_000)
    t, q = random.choice([(t, q), (1, q), (1, max(q, 5003 // n // p))])
    a, s, scales = case.operand(n, t, p), case.operand(n, t, q), case.operand(p, q)
    out = torch.rand(n, random.choice([127, 509, 32749]), dtype=case.dtype)
    expected = folded(out, a, s, scales, first := random.randrange(10**6))
    cpu.sketch_gradients(out, Factor(a), Factor(s), scales, first)
    assert_close(out, expected, TOLERANCE[case.dtype])


@randoms
def test_sign_scores(monkeypatch, random):
    case = Case(random, monkeypatch)
    n, m, width = case.sizes(3, 200_000)
    codes = torch.randint(256, (n, width), dtype=torch.uint8)
    levels = torch.randint(-128, 128, (m, 8 * width), dtype=torch.int8)
    case.assert_adds(lambda out: cpu.sign_scores(out, codes, levels), signed_sums(codes, levels))
