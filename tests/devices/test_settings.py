"""What goes wrong only on a GPU, shown with what a CPU has of it."""

import contextlib
import subprocess
import sys
import types

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gengap_fast as gf
from gengap_fast.common.randomness import keeping_random_state
from gengap_fast.gradients.model import state
from tests import zoo
from tests.oracles import assert_close


class Unordered(TorchDispatchMode):
    """As fused attention on CUDA: the later queries' gradients move in their last place."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        found = func(*args, **(kwargs or {}))
        if "flash_attention_for_cpu_backward" in str(func):
            later = found[0][:, :, 16:]
            later.copy_(later.where(torch.rand(later.shape) < 0.8, later.nextafter(2 * later)))
        return found


@pytest.mark.real_device("fused attention")
def test_attention_that_sums_in_any_order_stays_on_the_fast_path(pytestconfig):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 30, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **sizes))
    # A GPU needs no help, but long sequences.
    is_real = str(pytestconfig.getoption("--device")).startswith("cuda")
    ids = torch.randint(30, (7, 640 if is_real else 24))
    data, options = {"input_ids": ids, "labels": ids}, {"batch_size": 3}
    with contextlib.nullcontext() if is_real else Unordered():
        assert not gf.fallback_parameters(model, data, **options)
        gram = gf.gradient_gram(model, data, params="*q_proj*", **options)
    assert_close(gram, gf.gradient_gram(model, data, params="*q_proj*", batch_size=1), 1e-5)


def test_a_small_row_that_examples_share_is_not_taken_for_noise():
    def run(net, x):
        shared = net.a(torch.cat([x[:, 0], torch.ones_like(x[:, 0])]))
        own, common = shared.chunk(2)
        return own + 1e-3 * common.mean(0).expand_as(own)

    model, data = zoo.Net(run, a=nn.Linear(4, 3)), zoo.labelled(6, 1, 4)
    assert set(gf.fallback_parameters(model, data)) == {"a.weight", "a.bias"}


PRECISIONS = """
import torch
from gengap_fast.gradients.model.precision import full_precision
from torch import backends as b

leaves = b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn
def now():
    return [leaf.fp32_precision for leaf in (*leaves, b, b.mkldnn.matmul)]

for change in (
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('highest'); b.cudnn.allow_tf32 = False",
    "b.cuda.matmul.fp32_precision = 'none'; b.fp32_precision = 'tf32'",
):
    exec(change)
    before = now()
    with full_precision("cuda"):
        with b.cudnn.flags(enabled=False):
            pass
        assert "tf32" not in now(), (change, now())
        assert not b.cudnn.allow_tf32 and not b.cuda.matmul.allow_tf32, change
    assert now() == before, (change, before, now())
b.fp32_precision = "ieee"
assert "tf32" not in now(), now()
"""


def test_tf32_is_off_under_both_of_torchs_interfaces_and_comes_back():
    assert subprocess.run([sys.executable, "-c", PRECISIONS]).returncode == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("form", ["plain", "scripted", "traced", "none"])
def test_cudnn_is_off_for_recurrent_layers_in_any_form(form):
    model = {
        "plain": lambda: nn.LSTM(2, 2),
        "scripted": lambda: torch.jit.script(nn.LSTM(2, 2)),
        "traced": lambda: torch.jit.trace(nn.GRU(2, 2), torch.ones(3, 1, 2)),
        "none": lambda: nn.Linear(2, 2),
    }[form]()
    with contextlib.ExitStack() as stack:
        state._settle_cudnn(stack, list(model.modules()))
        assert (torch.backends.cudnn.enabled, torch.backends.cudnn.deterministic) == (
            form == "none",
            True,
        )
    assert (torch.backends.cudnn.enabled, torch.backends.cudnn.deterministic) == (True, False)


def test_cudas_generator_is_swapped_and_never_set(monkeypatch):
    """It has no `set_state` here, which would make cuDNN seed its dropout anew."""
    generator = types.SimpleNamespace(draws=[1])
    generator.graphsafe_get_state = lambda: generator.draws
    generator.clone_state = lambda: list(generator.draws)
    generator.graphsafe_set_state = lambda draws: setattr(generator, "draws", draws)
    monkeypatch.setattr(torch.cuda, "default_generators", [generator])
    own = generator.draws
    with keeping_random_state([torch.device("cuda", 0)]):
        generator.draws.append(2)
    assert generator.draws is own
    assert own == [1]


@pytest.mark.parametrize("has_kernels", [True, False])
def test_twin_runs_ask_for_deterministic_kernels(has_kernels):
    seen = []

    def forward(model, x):
        if model.training:
            if not has_kernels:
                x.clone().put_(torch.zeros(1, dtype=torch.long, device=x.device), x[0, :1])
            is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
            seen.append((torch.are_deterministic_algorithms_enabled(), is_strict))
        return model(x)

    recipe = {"optimizer": lambda p: torch.optim.SGD(p, 0.1), "epochs": 2, "batch_size": 4}
    data = zoo.labelled(8, 6)
    found = gf.twin_runs(zoo.mlp(), data, data, swaps=[(3, 3)], forward=forward, **recipe)
    assert set(seen) == {(True, has_kernels)}
    assert found.distance.tolist() == [[0, 0]]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("kind", ["ekfac", "kfac"])
def test_factors_that_do_not_fit_together_take_a_pass_each(kind, monkeypatch):
    from gengap_fast.curvature.kronecker import layers

    model, data, held = zoo.cnn(), zoo.labelled(20, 2, 8, 8), []
    expected = gf.influence_scores(model, data, data, curvature=kind)
    joined = layers._Gatherer.joined
    monkeypatch.setattr(layers, "memory_budget", lambda *_: 1)
    monkeypatch.setattr(
        layers._Gatherer, "joined", lambda s: held.append(list(x := joined(s))) or x
    )
    assert torch.equal(gf.influence_scores(model, data, data, curvature=kind), expected)
    assert held == [["0.weight"], ["4.weight"], ["8.weight"]]


LOCAL_RUNTIME = """
import ctypes
opened = ctypes.CDLL.__init__
ctypes.CDLL.__init__ = lambda library, name, *_, **__: opened(library, name, ctypes.RTLD_LOCAL)
import torch
from gengap_fast.kernels import cpu
torch.set_num_threads(2)
print(hasattr(ctypes.CDLL(None), "GOMP_parallel"), cpu.thread_count())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="loads libraries as Linux does")
def test_the_kernels_find_threads_that_torch_keeps_to_itself_as_on_aarch64():
    assert subprocess.check_output([sys.executable, "-c", LOCAL_RUNTIME]).split() == [
        b"False",
        b"2",
    ]
