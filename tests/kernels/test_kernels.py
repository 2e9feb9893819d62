"""One suite for every back end, against float64 einsum."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gengap_fast import kernels
from gengap_fast.kernels import Factor, reference
from tests.oracles import assert_close, folded, signed_sums

TOLERANCE = {torch.float32: 2e-6, torch.float64: 1e-14}
FLOATS = [torch.float64, torch.float32, torch.bfloat16, torch.float16]
dtypes = st.sampled_from(list(TOLERANCE))
layouts = st.sampled_from(["contiguous", "reversed", "gaps", "offset"])
counts = st.sampled_from([1, 2, 5, 6, 7, 16, 17, 33, 70])
small = st.integers(1, 5)
few = settings(max_examples=12)


def operand(shape, dtype, device, layout="contiguous"):
    """Positive on the whole, so that no result is all cancellation. NaN lies round the view."""
    values = (torch.randn(shape) + 1).to(device, dtype)
    if layout == "contiguous":
        return values
    if layout == "reversed":
        order = list(range(len(shape)))[::-1]
        return values.permute(order).contiguous().permute(order)
    if layout == "gaps":
        return values.new_full((*shape, 2), math.nan)[..., 1].copy_(values)
    return values.new_full((values.numel() + 2,), math.nan)[1:-1].view(shape).copy_(values)


def assert_adds(run, expected, dtype, device, layout="contiguous", upper=False):
    out = operand(expected.shape, torch.float64, device, layout)
    expected = expected.to(device) + out
    run(out)
    mask = torch.triu if upper else lambda tensor: tensor
    assert_close(mask(out), mask(expected), TOLERANCE[dtype])


def patches(count, channels, size, stride, dtype, device, layout):
    image = operand((count, channels, 6, 5), dtype, device, layout)
    return Factor(image.unfold(2, size, stride).unfold(3, 2, 1).permute(0, 2, 3, 1, 4, 5), 2, 3)


def wide(factor):
    return factor.matrices().double()


def factored_gram(la, ls, ra, rs, bias):
    a = torch.einsum("itp,jup->itju", wide(la), wide(ra)) + bias
    return (a * torch.einsum("itq,juq->itju", wide(ls), wide(rs))).sum((1, 3))


def pair_scores(la, ls, ra, rs, weights):
    left, right = (
        torch.einsum("ik,il->ikl", s.double(), a.double()) for a, s in [(la, ls), (ra, rs)]
    )
    return (left * weights).flatten(1) @ right.flatten(1).T


@few
@given(
    st.lists(st.tuples(st.sampled_from([0, 1, 7, 129, 2100]), small), min_size=1, max_size=4),
    st.data(),
)
def test_layer_moments(kernel_device, shapes, data):
    a, b = (
        [
            operand(shape, data.draw(st.sampled_from(FLOATS)), kernel_device, data.draw(layouts))
            for shape in shapes
        ]
        for _ in range(2)
    )
    scales = data.draw(st.sampled_from([None, [(0.3, -2.0 - k) for k in range(len(a))]]))
    expected = []
    for x, y, (u, v) in zip(a, b, scales or [(1, 1)] * len(a), strict=True):
        x, y = u * x.double(), v * y.double()
        expected.append([float(t.square().sum()) for t in (x, y, x - y)])
    expected = torch.tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(
        kernels.layer_moments(a, b, scales).cpu(), expected, rtol=1e-13, atol=0
    )
    single = kernels.layer_moments(a, None, scales).cpu()
    torch.testing.assert_close(single, expected[:, :1], rtol=1e-13, atol=0)


def test_layer_moments_across_chunks(kernel_device):
    a = [operand((n,), torch.float32, kernel_device) for n in (65536, 0, 3, 2 * 65536 + 5)]
    b = [x.bfloat16() for x in a]
    sides = [(x.double(), y.double()) for x, y in zip(a, b, strict=True)]
    expected = torch.stack([torch.stack([x @ x, y @ y, (x - y) @ (x - y)]) for x, y in sides])
    torch.testing.assert_close(kernels.layer_moments(a, b), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_values_widen_exactly(kernel_device, dtype):
    values = torch.arange(-(2**15), 2**15).to(kernel_device, torch.int16).view(dtype)
    finite = values[values.isfinite()]
    assert kernels.layer_moments([finite], [finite.double()])[0, 2] == 0
    odd = [torch.full((70,), v, dtype=dtype, device=kernel_device) for v in (math.inf, math.nan)]
    assert [str(v) for v in kernels.layer_moments(odd)[:, 0].tolist()] == ["inf", "nan"]


@few
@given(counts, counts, small, small, counts, counts, st.booleans(), dtypes, layouts)
def test_factored_gram(kernel_device, n, m, t, u, p, q, bias, dtype, layout):
    shapes = (n, t, p), (n, t, q), (m, u, p), (m, u, q)
    factors = [Factor(operand(shape, dtype, kernel_device, layout)) for shape in shapes]
    assert_adds(
        lambda out: kernels.factored_gram(out, *factors, bias=bias),
        factored_gram(*factors, bias),
        dtype,
        kernel_device,
        layout,
    )


@pytest.mark.parametrize(
    ("n", "t", "p", "q"), [(200, 1, 20, 5), (23, 7, 9, 4), (3, 150, 3, 5), (19, 2, 1100, 530)]
)
def test_factored_gram_upper(kernel_device, n, t, p, q):
    factors = [Factor(operand((n, t, k), torch.float32, kernel_device)) for k in (p, q)] * 2
    assert_adds(
        lambda out: kernels.factored_gram(out, *factors, bias=True, upper=True),
        factored_gram(*factors, True),
        torch.float32,
        kernel_device,
        upper=True,
    )


@few
@given(small, small, st.integers(1, 3), st.integers(1, 2), counts, dtypes, layouts)
def test_patches_are_read_in_place(kernel_device, n, channels, size, stride, q, dtype, layout):
    a = patches(n, channels, size, stride, dtype, kernel_device, layout)
    s = Factor(operand((n, q, *a.values.shape[1:3]), dtype, kernel_device, layout).movedim(1, 3), 2)
    out = operand((n, a.shape[2], q), dtype, kernel_device, layout).fill_(math.nan)
    kernels.example_gradients(out, a, s)
    assert_close(out, wide(a).mT @ wide(s), TOLERANCE[dtype])
    squares = (wide(a).mT @ wide(s)).square().sum(0)
    assert_adds(lambda out: kernels.squared_gradients(out, a, s), squares, dtype, kernel_device)
    assert_adds(
        lambda out: kernels.factored_gram(out, a, s, a, s),
        factored_gram(a, s, a, s, False),
        dtype,
        kernel_device,
    )
    assert_adds(
        lambda out: kernels.dense_gram(out, a.values, a.values, column_axes=5),
        wide(a).flatten(1) @ wide(a).flatten(1).T,
        dtype,
        kernel_device,
    )


@pytest.mark.parametrize(
    ("t", "p", "q"), [(1, 12, 64), (1030, 13, 17), (8200, 2, 3), (3, 800, 150), (0, 2, 3)]
)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_example_gradients_across_blocks(kernel_device, t, p, q, dtype):
    a, s = (Factor(operand((1, 2, t, k), dtype, kernel_device)) for k in (p, q))
    out = torch.full((1, 2, p, q), math.nan, dtype=dtype, device=kernel_device)
    kernels.example_gradients(out, a, s)
    assert_close(out[0], wide(a).mT @ wide(s), TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("n", "t", "p", "q"), [(9, 70, 13, 17), (2, 1030, 5, 3), (3, 2, 400, 150), (2, 0, 2, 3)]
)
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_squared_gradients_across_blocks(kernel_device, n, t, p, q, dtype):
    a, s = (Factor(operand((n, t, k), dtype, kernel_device)) for k in (p, q))
    squares = (wide(a).mT @ wide(s)).square().sum(0)
    assert_adds(lambda out: kernels.squared_gradients(out, a, s), squares, dtype, kernel_device)


@few
@given(counts, counts, st.sampled_from([0, 1, 3, 40, 515]), dtypes, layouts, layouts)
def test_dense_gram(kernel_device, n, m, depth, dtype, left_layout, right_layout):
    left = operand((n, depth), dtype, kernel_device, left_layout)
    right = operand((m, depth), dtype, kernel_device, right_layout)
    assert_adds(
        lambda out: kernels.dense_gram(out, left, right),
        left.double() @ right.double().T,
        dtype,
        kernel_device,
        left_layout,
    )


@pytest.mark.parametrize(("n", "depth"), [(400, 9), (9, 5000), (135, 1030)])
@pytest.mark.parametrize("threads", [1, 3])
def test_dense_gram_upper(kernel_device, set_threads, n, depth, threads):
    set_threads(threads)
    rows = operand((n, depth), torch.float32, kernel_device)
    assert_adds(
        lambda out: kernels.dense_gram(out, rows, rows, upper=True),
        rows.double() @ rows.double().T,
        torch.float32,
        kernel_device,
        upper=True,
    )


@few
@given(counts, counts, counts, small, dtypes, layouts)
def test_pair_scores(kernel_device, n, m, p, q, dtype, layout):
    shapes = (n, p), (n, q), (m, p), (m, q), (q, p)
    operands = [operand(shape, dtype, kernel_device, layout) for shape in shapes]
    expected = pair_scores(*operands)
    assert_adds(
        lambda out: kernels.pair_scores(out, *operands), expected, dtype, kernel_device, layout
    )


@pytest.mark.parametrize(("n", "p", "q"), [(150, 5, 37), (7, 1030, 2)])
def test_pair_scores_across_blocks(kernel_device, n, p, q):
    shapes = (n, p), (n, q), (3, p), (3, q), (q, p)
    operands = [operand(shape, torch.float32, kernel_device) for shape in shapes]
    expected = pair_scores(*operands)
    assert_adds(
        lambda out: kernels.pair_scores(out, *operands), expected, torch.float32, kernel_device
    )


@pytest.mark.slow
def test_long_float32_sums_do_not_drift(kernel_device):
    """A float32 running sum of these products would be off by 1e-4."""
    rows = torch.full((2, 40_000), 0.1, device=kernel_device)
    out = torch.zeros(2, 2, dtype=torch.float64, device=kernel_device)
    kernels.dense_gram(out, rows, rows)
    assert_close(out, rows.double() @ rows.double().T, 1e-5)


def test_the_same_call_gives_the_same_bits(kernel_device):
    rows = operand((20, 3000), torch.float32, kernel_device)
    results = [torch.zeros(20, 20, dtype=torch.float64, device=kernel_device) for _ in range(3)]
    for out in results:
        kernels.dense_gram(out, rows, rows)
    assert all(torch.equal(results[0], out) for out in results)


@pytest.mark.parametrize("upper", [False, True])
def test_the_reference_copies_patches_a_few_examples_at_a_time(monkeypatch, upper):
    monkeypatch.setattr(reference, "_block_elements", lambda device: 100)
    a = patches(11, 3, 3, 1, torch.float64, "cpu", "contiguous")
    s = Factor(operand((11, 4, 4, 2), torch.float64, "cpu"), 2)
    columns, rows = a.values.permute(3, 4, 5, 0, 1, 2), wide(a).flatten(0, 1)
    for run, expected in (
        (
            lambda out: reference.factored_gram(out, a, s, a, s, upper=upper),
            factored_gram(a, s, a, s, False),
        ),
        (
            lambda out: reference.dense_gram(out, columns, columns, column_axes=3, upper=upper),
            rows.T @ rows,
        ),
    ):
        assert_adds(run, expected, torch.float64, "cpu", upper=upper)


@few
@given(small, st.sampled_from([0, 1, 1, 3]), counts, counts, counts, dtypes, layouts)
def test_sketch_gradients(kernel_device, n, t, p, q, buckets, dtype, layout):
    a, s = (operand((n, t, k), dtype, kernel_device, layout) for k in (p, q))
    scales = operand((p, q), dtype, kernel_device, layout)
    out = operand((n, 9 * buckets + 1), dtype, kernel_device)[:, 1:]
    expected = folded(out, a, s, scales, first := 2**30 + p)
    kernels.sketch_gradients(out, Factor(a), Factor(s), scales, first)
    assert_close(out, expected, TOLERANCE[dtype])


def test_sketch_gradients_of_a_convolution(kernel_device):
    a = patches(3, 2, 3, 2, torch.float32, kernel_device, "contiguous")
    s, scales = (operand(x, torch.float32, kernel_device) for x in ((3, 8, 5), (5, 12)))
    out = torch.zeros(3, 13, device=kernel_device)
    expected = folded(out, s, a.matrices(), scales, 4)
    kernels.sketch_gradients(out, Factor(s), a, scales, 4)
    assert_close(out, expected, 2e-6)


@few
@given(counts, st.sampled_from([1, 4, 5, 17]), st.sampled_from([0, 1, 15, 64, 80, 131]), layouts)
def test_sign_scores(kernel_device, n, m, width, layout):
    codes = torch.randint(256, (n, width + 1), dtype=torch.uint8, device=kernel_device)[:, 1:]
    levels = torch.randint(-128, 128, (m, 8 * width), dtype=torch.int8, device=kernel_device)
    out = operand((n, m), torch.float64, kernel_device, layout).round_()
    expected = out.cpu() + signed_sums(codes, levels)
    kernels.sign_scores(out, codes, levels)
    assert torch.equal(out.cpu(), expected)


@pytest.mark.parametrize("level", [-128, 127])
def test_sign_scores_do_not_overflow(kernel_device, level):
    codes = torch.full((2, 2200), 255, dtype=torch.uint8, device=kernel_device)
    levels = torch.full((5, 8 * 2200), level, dtype=torch.int8, device=kernel_device)
    out = torch.zeros(2, 5, dtype=torch.float64, device=kernel_device)
    kernels.sign_scores(out, codes, levels)
    assert (out == 8 * 2200 * level).all()


@pytest.mark.parametrize(("n", "t", "p", "q"), [(9, 7, 32, 64), (9, 8, 96, 33), (45, 9, 1056, 64)])
@pytest.mark.parametrize("spoil", [None, "a value", "tiny values"])
@pytest.mark.parametrize("upper", [False, True])
def test_factors_that_hold_bfloat16_values(kernel_device, n, t, p, q, spoil, upper):
    a, s = (operand((n, t, k), torch.bfloat16, kernel_device).float() for k in (p, q))
    if spoil == "a value":
        a[-1, -1, -1] = 1000.3
    elif spoil:
        a, s = a * 2.0**-65, s * 2.0**50
    factors = [Factor(a), Factor(s)] * 2
    out = torch.zeros(n, n, dtype=torch.float64, device=kernel_device)
    kernels.factored_gram(out, *factors, upper=upper)
    mask = torch.triu if upper else lambda tensor: tensor
    assert_close(mask(out), mask(factored_gram(*factors, False)), TOLERANCE[torch.float32])
