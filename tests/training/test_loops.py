import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gengap_fast import Monitor
from tests import zoo
from tests.training.runs import (
    Witness,
    all_probes,
    assert_same_bits,
    assert_zetas,
    batch,
    float64_zeta,
    loss_at,
    matrices,
    seed_everything,
    train,
    weights_of,
)

IMAGE = (2, 8, 8)


def plain(model, optimizer):
    train(model, optimizer, 4, IMAGE)


def accumulating_and_clipping(model, optimizer):
    for step in range(12):
        (loss_at(model, step, IMAGE) / 3).backward()
        if step % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


def inside_autocast(model, optimizer):
    for step in range(4):
        with torch.autocast("cpu", torch.bfloat16):
            train(model, optimizer, [step], IMAGE)


def with_closures(model, optimizer):
    def closure(step):
        optimizer.zero_grad()
        loss = loss_at(model, step, IMAGE)
        loss.backward()
        return loss

    for step in (0, 2):
        assert optimizer.step(functools.partial(closure, step)) > 0
        assert optimizer.step(closure=functools.partial(closure, step + 1)) > 0


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0)
    for step in range(5):
        optimizer.zero_grad()
        scaler.scale(loss_at(model, step, IMAGE) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


def compiled(model, optimizer):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    model = torch.compile(model, backend="aot_eager")
    for index in range(4):
        optimizer.zero_grad()
        loss_at(model, index, IMAGE).backward()
        step()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs


def accelerated(model, optimizer):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(8):
        with accelerator.accumulate(model):
            accelerator.backward(loss_at(model, step, IMAGE))
            optimizer.step()
            optimizer.zero_grad()


LOOPS = [plain, accumulating_and_clipping, inside_autocast, with_closures, scaled]
LOOPS += [compiled, accelerated]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.usefixtures("fresh_accelerate")
def test_zeta_is_that_of_the_gradient_stepped_on(loop):
    model = zoo.cnn()
    optimizer = Witness(model.parameters())
    monitor = Monitor(model, optimizer)
    loop(model, optimizer)
    assert monitor.history["step"].tolist() == [0, 1, 2, 3]
    assert_zetas(monitor, optimizer.zetas)


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.usefixtures("fresh_accelerate")
def test_training_is_bit_identical_with_probes(loop):
    def run(monitored):
        seed_everything()
        model = zoo.cnn()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        probes = all_probes(batch(99, IMAGE))
        options = {"reference": "start", "probes": probes, "probe_every": 2}
        monitor = Monitor(model, optimizer, **options) if monitored else None
        loop(model, optimizer)
        assert not monitored or [len(h) for h in monitor.probe_history.values()] == [2, 2, 2]
        return weights_of(model), torch.get_rng_state()

    assert_same_bits(run(True), run(False))


@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_fused_optimizer_gets_gradients_that_are_still_scaled(kind, unscale_first):
    def run(monitored):
        seed_everything()
        model = zoo.mlp()
        optimizer = kind(model.parameters(), lr=0.01, fused=True)
        options = {"every": 2, "probes": {"one": lambda model: 1}, "probe_every": 1}
        monitor = Monitor(model, optimizer, **options) if monitored else None
        scaler, expected = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2), []
        for step in range(7):
            optimizer.zero_grad()
            overflows = step in (0, 2)
            scaler.scale(loss_at(model, step) * (torch.inf if overflows else 1)).backward()
            if not overflows:
                expected.append(float64_zeta(matrices(model)) / scaler.get_scale())
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        if monitored:
            assert monitor.history["step"].tolist() == [0, 2, 4]
            assert [step for step, _ in monitor.probe_history["one"]] == [0, 1, 2, 3, 4]
            assert_zetas(monitor, expected[::2])
        return weights_of(model)

    assert_same_bits(run(True), run(False))


def test_lbfgs_is_read_at_the_first_call_of_its_closure():
    model, expected = zoo.mlp(), []
    twin = copy.deepcopy(model)
    optimizers = [
        torch.optim.LBFGS(m.parameters(), max_iter=3, line_search_fn="strong_wolfe")
        for m in (model, twin)
    ]
    monitor = Monitor(model, optimizers[0])

    def closure(net):
        net.zero_grad()
        loss = loss_at(net, 0)
        loss.backward()
        return loss

    for _ in range(3):
        closure(twin)
        expected.append(float64_zeta(matrices(twin)))
        for net, optimizer in zip((model, twin), optimizers, strict=True):
            optimizer.step(functools.partial(closure, net))
    assert_zetas(monitor, expected)
    assert_same_bits(weights_of(model), weights_of(twin))


def test_each_of_several_optimizers_records_its_own_layers():
    model = zoo.mlp()
    first, second = Witness(model[:1].parameters(), 0.1), Witness(model[1:].parameters(), 0.2)
    monitor = Monitor(model, [first, second, first])
    for step in range(2):
        loss_at(model, step).backward()
        first.step()
        second.step()
    assert_zetas(monitor, [z for pair in zip(first.zetas, second.zetas, strict=True) for z in pair])
    assert monitor.history["lr"].tolist() == [0.1, 0.2] * 2
    assert (monitor.history["grad_norm"] > 0).tolist() == [[1, 0, 0], [0, 1, 1]] * 2
    with pytest.warns(UserWarning, match="every=10 never records some"):
        Monitor(model, [first, second], every=10)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_made_before_or_after(scheduler_first):
    model = zoo.mlp()
    optimizer = Witness(model.parameters(), lr=1.0)
    make = functools.partial(torch.optim.lr_scheduler.ExponentialLR, optimizer, 0.5)
    scheduler = make() if scheduler_first else None
    monitor = Monitor(model, optimizer)
    scheduler = scheduler or make()
    for step in range(3):
        train(model, optimizer, [step])
        scheduler.step()
    assert monitor.history["lr"].tolist() == [1, 0.5, 0.25]
    assert_zetas(monitor, optimizer.zetas)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.SparseAdam])
@pytest.mark.parametrize("reference", [None, "start"])
@pytest.mark.real_device("sparse gradients")
def test_sparse_gradients_with_repeated_rows(kind, reference):
    def run(monitored):
        seed_everything()
        model = nn.Embedding(9, 3, sparse=True)
        optimizer, expected = kind(model.parameters(), lr=0.1), []
        options = {"reference": reference, "probes": {"p": lambda m: m.weight.grad.zero_().sum()}}
        monitor = Monitor(model, optimizer, **options) if monitored else None
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1, 1, 4, 1])).square().sum().backward()
            expected.append(float64_zeta([model.weight]))
            optimizer.step()
        if monitored:
            assert_zetas(monitor, expected)
        return weights_of(model)

    assert_same_bits(run(True), run(False))


class Child(Witness):
    fails = False

    def step(self, closure=None):
        if self.fails:
            raise KeyboardInterrupt
        return super().step(closure)


@pytest.mark.parametrize("loop", [plain, with_closures, compiled])
def test_a_subclass_that_fires_the_hooks_twice_even_after_an_interrupt(loop):
    model = zoo.cnn()
    # Making one gives the parent's step its hooks too.
    Witness(model.parameters())
    optimizer = Child(model.parameters())
    monitor = Monitor(model, optimizer)
    optimizer.fails = True
    with pytest.raises(KeyboardInterrupt):
        train(model, optimizer, 1, IMAGE)
    optimizer.fails = False
    loop(model, optimizer)
    assert monitor.history["step"].tolist() == [0, 1, 2, 3]
    assert_zetas(monitor, optimizer.zetas)


def by_accelerate(model, optimizer):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(optimizer)


def by_fabric(model, optimizer):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup(model, optimizer)[1]


def by_lookahead(model, optimizer):
    from timm.optim import Lookahead

    return Lookahead(optimizer, k=2)


@pytest.mark.parametrize("wrap", [by_accelerate, by_fabric, by_lookahead])
@pytest.mark.usefixtures("fresh_accelerate")
def test_a_wrapped_optimizer(wrap):
    model = zoo.mlp()
    inner = Witness(model.parameters())
    optimizer = wrap(model, inner)
    monitor = Monitor(model, optimizer)
    train(model, optimizer, 3)
    assert_zetas(monitor, inner.zetas)


def test_a_hook_added_later_may_still_clip():
    model = zoo.mlp()
    optimizer = Witness(model.parameters())
    monitors = [Monitor(model, optimizer) for _ in range(3)]
    handle = optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_value_(model.parameters(), 1e-3)
    )
    train(model, optimizer, 2)
    handle.remove()
    train(model, optimizer, 2)
    for monitor in monitors:
        assert_zetas(monitor, optimizer.zetas)


def test_parameters_that_are_replaced_are_followed_and_new_ones_named():
    model = zoo.mlp()
    optimizer = Witness(model[2:].parameters())
    monitor = Monitor(model, optimizer, reference="start")
    train(model, optimizer, 1)
    model.load_state_dict(weights_of(model), assign=True)
    optimizer.param_groups[0]["params"] = list(model[2:].parameters())
    train(model, optimizer, 1)
    assert_zetas(monitor, optimizer.zetas)
    optimizer.add_param_group({"params": model[0].parameters()})
    with pytest.warns(UserWarning, match=r"leaves them out: '0.weight'.*layers=") as caught:
        train(model, optimizer, 2)
    assert len(caught) == 1


def test_steps_that_cannot_be_read_are_reported():
    class Deaf(Witness):
        def step(self, closure=None, grad_scaler=None):
            pass

    model = zoo.mlp()
    optimizer = Deaf(model.parameters())
    monitor = Monitor(model, optimizer)
    with pytest.warns(UserWarning, match="no gradient at the first step"):
        optimizer.step()
    with pytest.warns(UserWarning, match="without calling its closure"):
        optimizer.step(lambda: None)
    with pytest.raises(TypeError, match="takes the GradScaler itself"):
        optimizer.step(grad_scaler=torch.amp.GradScaler("cpu"))
    assert monitor.history["step"].tolist() == [0]


def test_a_probe_spares_a_graph_that_a_second_optimizer_still_needs():
    model = zoo.mlp()
    optimizer = Witness(model[0].parameters())
    Monitor(model, optimizer, probes=all_probes(batch(0)))
    pending = model[4](torch.ones(7, requires_grad=True)).square().sum()
    F.cross_entropy(model(batch(0)[0]), batch(0)[1]).backward()
    optimizer.step()
    assert torch.autograd.grad(pending, model[4].weight)[0].abs().sum() > 0


def test_deepspeed_is_refused_by_name():
    """By the marks that it leaves, as DeepSpeed compiles its own extensions when it starts."""
    model = zoo.mlp()
    zero = type("DeepSpeedZeroOptimizer", (), {"__module__": "deepspeed.runtime.zero", "step": 0})
    wrapper = type("Wrapper", (), {})()
    wrapper.optimizer = zero()
    for optimizer in (zero(), wrapper):
        with pytest.raises(TypeError, match="DeepSpeed's"):
            Monitor(model, optimizer)
    model[0].weight.ds_id = 0
    with pytest.raises(TypeError, match="sharded by DeepSpeed"):
        Monitor(model, Witness(model.parameters()))
