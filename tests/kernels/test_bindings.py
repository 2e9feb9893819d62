"""No call into the compiled module can crash the process."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gengap_fast import layer_angle_distance
from gengap_fast.kernels import _native, cpu


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype)


def dense_gram(isa="baseline", threads=2, out=None, left=None, axes=1):
    out = ones(2, 3, dtype=torch.float64) if out is None else out
    left = ones(2, 4) if left is None else left
    _native.dense_gram(isa, threads, out, (left, axes), (ones(3, 4), 1), False)


def shrunk(offset, size):
    tensor = torch.ones(12)[offset : offset + 8].view(2, 4)
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"isa": "avx1024"}, ValueError, "instruction set"),
        (lambda: {"threads": 0}, ValueError, "threads"),
        (lambda: {"threads": 10**6}, ValueError, "threads"),
        (lambda: {"out": ones(2, 3)}, TypeError, "float64"),
        (lambda: {"out": ones(3, 2, dtype=torch.float64)}, ValueError, "shape"),
        (lambda: {"out": torch.ones(3).double().expand(2, 3)}, ValueError, "expanded"),
        (lambda: {"left": ones(2, 5)}, ValueError, "columns"),
        (lambda: {"left": ones(2, 4, dtype=torch.float64)}, TypeError, "all float32"),
        (lambda: {"left": ones(2, 4, dtype=torch.int32)}, TypeError, "must be float64"),
        (lambda: {"left": 0xDEADBEEF}, TypeError, "a tensor"),
        (lambda: {"left": torch.ones(1).expand(2**30, 2**30)}, ValueError, "too many"),
        (lambda: {"left": shrunk(0, 0)}, ValueError, "beyond the memory"),
        (lambda: {"left": shrunk(4, 0)}, ValueError, "beyond the memory"),
        (lambda: {"left": shrunk(4, 47)}, ValueError, "beyond the memory"),
        (lambda: {"axes": 3}, ValueError, "axes"),
        (lambda: {"axes": -1}, ValueError, "axes"),
    ],
)
def test_bad_arguments_raise(options, error, message):
    with pytest.raises(error, match=message):
        dense_gram(**options())


@pytest.mark.parametrize(
    ("codes", "levels", "error", "message"),
    [
        (ones(2, 4, dtype=torch.int8), ones(3, 32, dtype=torch.int8), TypeError, "uint8"),
        (ones(2, 4, dtype=torch.uint8), ones(3, 32), TypeError, "int8"),
        (ones(2, 4, dtype=torch.uint8), ones(3, 31, dtype=torch.int8), ValueError, "each bit"),
        (ones(4, 2, dtype=torch.uint8).T, ones(3, 32, dtype=torch.int8), ValueError, "consecutive"),
        (ones(8, dtype=torch.uint8), ones(3, 32, dtype=torch.int8), ValueError, "matrices"),
        (ones(3, 4, dtype=torch.uint8), ones(3, 32, dtype=torch.int8), ValueError, "wrong shape"),
    ],
)
def test_bad_signs_raise(codes, levels, error, message):
    with pytest.raises(error, match=message):
        _native.sign_scores("baseline", 1, ones(2, 3, dtype=torch.float64), codes, levels)


@pytest.mark.parametrize(
    ("out", "scales", "first", "message"),
    [
        (ones(3, 7), ones(4, 5), 0, "wrong shape"),
        (ones(2, 7), ones(5, 4), 0, "do not match"),
        (ones(2, 7), ones(5, 4).T, 0, "consecutive"),
        (ones(7, 2).T, ones(4, 5), 0, "consecutive"),
        (ones(1, 7).expand(2, 7), ones(4, 5), 0, "expanded"),
        (ones(2, 7), ones(4, 5), -1, "out of range"),
        (ones(2, 0), ones(4, 5), 0, "out of range"),
    ],
)
def test_a_bad_sketch_raises(out, scales, first, message):
    factors = (ones(2, 3, 4), 1, 1), (ones(2, 3, 5), 1, 1)
    with pytest.raises(ValueError, match=message):
        _native.sketch_gradients("baseline", 1, out, *factors, scales, first)


def test_lists_of_layers_must_agree():
    def moments(out, a, b, scales=None):
        _native.layer_moments("baseline", 1, ones(*out, dtype=torch.float64), a, b, scales)

    with pytest.raises(ValueError, match="length"):
        moments((1, 3), [ones(4)], [])
    with pytest.raises(ValueError, match="differ in shape"):
        moments((1, 3), [ones(4)], [ones(5)])
    with pytest.raises(ValueError, match="scales"):
        moments((1, 1), [ones(4)], None, [])
    with pytest.raises(ValueError, match="wrong shape"):
        moments((1, 1), [ones(4)], [ones(4)])


@settings(max_examples=300)
@given(
    st.data(),
    st.sampled_from(["factored_gram", "example_gradients", "squared_gradients", "pair_scores"]),
)
def test_any_shapes_run_or_raise_and_write_only_to_the_output(data, kernel):
    """Shapes start out right, with empty axes among them, and then one may be spoilt."""
    n, m, t, p, q = (data.draw(st.integers(0, 3)) for _ in range(5))
    shapes = {
        "factored_gram": [(n, m), (n, t, p), (n, t, q), (m, t, p), (m, t, q)],
        "example_gradients": [(n, p, q), (n, t, p), (n, t, q)],
        "squared_gradients": [(p, q), (n, t, p), (n, t, q)],
        "pair_scores": [(n, m), (n, p), (n, q), (m, p), (m, q), (q, p)],
    }[kernel]
    if spoilt := data.draw(st.booleans()):
        index = data.draw(st.integers(0, len(shapes) - 1))
        shapes[index] = data.draw(st.lists(st.integers(0, 4), max_size=4))
    size = torch.Size(shapes[0]).numel()
    guarded = torch.zeros(size + 64, dtype=torch.float64)
    out = guarded[32 : 32 + size].view(shapes[0])
    operands = [ones(*shape, dtype=torch.float64) for shape in shapes[1:]]
    factors = [(operand, 1, 1) for operand in operands]
    arguments = {
        "factored_gram": [out, *factors, False, False],
        "example_gradients": [(out, 1, 1), *factors],
        "squared_gradients": [out, *factors],
        "pair_scores": [out, *operands],
    }[kernel]
    try:
        getattr(_native, kernel)(cpu.instruction_set(), 2, *arguments)
    except ValueError:
        assert spoilt
    if not spoilt:
        cell = {
            "factored_gram": t * t * p * q,
            "example_gradients": t,
            "squared_gradients": n * t * t,
            "pair_scores": p * q,
        }
        assert (guarded[32 : 32 + size] == cell[kernel]).all()
    assert not guarded[:32].any()
    assert not guarded[32 + size :].any()


def test_storage_stays_resizable():
    weight = torch.ones(2, 2)
    layer_angle_distance(weight, weight)
    assert weight.untyped_storage().resizable()


@pytest.mark.slow
def test_more_than_two_to_the_31_values():
    values = torch.ones(2**31 + 70, dtype=torch.bfloat16)
    values[-1] = 3
    assert cpu.layer_moments([values]).item() == 2**31 + 69 + 9


def test_the_instruction_set_can_be_capped(monkeypatch):
    monkeypatch.setenv("GENGAP_CPU_ISA", "baseline")
    assert cpu.instruction_set() == "baseline"
    monkeypatch.setenv("GENGAP_CPU_ISA", "avx512")
    assert cpu.instruction_set() == max(
        set(_native.instruction_sets()) & set(cpu.INSTRUCTION_SETS), key=cpu.INSTRUCTION_SETS.index
    )
    monkeypatch.setenv("GENGAP_CPU_ISA", "sse")
    with pytest.raises(ValueError, match="GENGAP_CPU_ISA is 'sse'"):
        cpu.instruction_set()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_share_the_threads_of_torch():
    script = (
        "import os, torch; from gengap_fast.kernels import cpu; x = torch.ones(10**7); x.sum();"
        "count = lambda: len(os.listdir('/proc/self/task')); before = count();"
        "cpu.layer_moments([x]); print(cpu.thread_count(), count() - before)"
    )
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.split() == ["2", "0"]
