"""One rank's part in test_ranks.py."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.utils._python_dispatch import TorchDispatchMode

from gengap_fast import Monitor, layer_angle_distance, zeta
from tests.training.runs import Witness, batch

STEPS = 4


def build(seed=0):
    """Odd sizes, a layer of one row that leaves a rank's shard empty, and a tied weight."""
    torch.manual_seed(seed)
    layers = [nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7)]
    model = nn.Sequential(*layers, nn.Linear(7, 1), nn.Linear(1, 3))
    model[4].weight = model[2].weight
    return model


def train(model, optimizer, steps, share=slice(None)):
    for step in steps:
        x, y = batch(step)
        optimizer.zero_grad()
        F.cross_entropy(model(x[share]), y[share]).backward()
        optimizer.step()


def sharded(model, shape=(2,), **options):
    names = ("replicas", "shards")[-len(shape) :]
    options["mesh"] = init_device_mesh("cpu", shape, mesh_dim_names=names)
    for layer in (model[0], model[5], model):
        fully_shard(layer, **options)
    return model


SCHEMES = {
    "ddp": lambda model: nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True),
    "zero": nn.parallel.DistributedDataParallel,
    "fsdp2": sharded,
    "fsdp2, replicas only": lambda model: sharded(model, (2, 1)),
    "fsdp2, hybrid": lambda model: sharded(model, (1, 2)),
}


def optimizer_for(model, scheme=None):
    if scheme == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    return torch.optim.SGD(model.parameters(), lr=0.1)


def output_probe(model):
    with torch.no_grad():
        return model(batch(9)[0]).square().sum()


def backward_probe(model):
    model(batch(9)[0]).sum().backward()
    return output_probe(model)


def failing_probe(model):
    model(torch.ones(2, 5))


def lonely_probe(model):
    """Under DDP, one rank may run the model alone."""
    if dist.get_rank() == 0 and isinstance(model, nn.parallel.DistributedDataParallel):
        backward_probe(model)


def local_weights(model):
    return [p.to_local() if isinstance(p, DTensor) else p for p in model.state_dict().values()]


def monitored_run(scheme, folder, share):
    plain, model = (SCHEMES[scheme](build()) for _ in range(2))
    train(plain, optimizer_for(plain, scheme), range(STEPS), share)
    optimizer = optimizer_for(model, scheme)
    probes = {"output": output_probe, "backward": backward_probe}
    options = {"probes": probes, "probe_every": 2, "log": folder / f"{scheme}.jsonl"}
    monitor = Monitor(model, optimizer, reference="start", **options)
    other = Monitor(
        model, optimizer, reference=folder / "other.pt", probes={"z": zeta}, probe_every=2
    )
    Monitor(model, optimizer, probes={"fails": failing_probe, "alone": lonely_probe}, probe_every=1)
    train(model, optimizer, range(STEPS), share)
    return {
        "history": monitor.history,
        "probes": monitor.probe_history,
        "from the file": other.history["distance"],
        "weights": local_weights(model),
        "plain weights": local_weights(plain),
        "zetas": [result.item() for _, result in other.probe_history["z"]],
        "distances": [
            layer_angle_distance(*sides)
            for sides in [(model, build(1)), (build(1), model.state_dict()), (model, plain)]
        ],
    }


class Traffic(TorchDispatchMode):
    """Notes each collective call, with the size of its first tensor."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            first = args[0][0] if isinstance(args[0], list) else args[0]
            self.calls.append((function.__name__, first.numel()))
        return NotImplemented if DTensor in types else function(*args, **kwargs or {})


def traffic(share):
    model = sharded(build())
    optimizer = optimizer_for(model)
    train(model, optimizer, [0], share)
    Monitor(model, optimizer, reference="start")
    with Traffic() as seen:
        optimizer.step()
    return seen.calls


def resumed_run(folder, share):
    model = sharded(build())
    optimizer = optimizer_for(model)
    with Monitor(model, optimizer, reference="start") as monitor:
        train(model, optimizer, range(2), share)
    torch.save(monitor.state_dict(), folder / f"state{dist.get_rank()}.pt")
    dist.barrier()
    own, others = (
        torch.load(folder / f"state{(dist.get_rank() + shift) % 2}.pt") for shift in (0, 1)
    )
    monitor = Monitor(model, optimizer, reference="start")
    refusal = error_of(lambda: monitor.load_state_dict(others))
    monitor.load_state_dict(own)
    checkpoint.save({"monitor": monitor}, checkpoint_id=folder / "distributed")
    monitor.close()
    monitor = Monitor(model, optimizer, reference="start")
    checkpoint.load({"monitor": monitor}, checkpoint_id=folder / "distributed")
    train(model, optimizer, range(2, STEPS), share)
    path = folder / f"shards{dist.get_rank()}.pt"
    torch.save(model.state_dict(), path)
    from_shards = error_of(lambda: layer_angle_distance(path, model))
    return {"history": monitor.history, "refusal": refusal, "from shards": from_shards}


def unusual_dtensors():
    """Gathered copies in bfloat16, and a gradient of which each rank holds a term."""
    model = sharded(build(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    output_probe(model)
    mesh = init_device_mesh("cpu", (2,))
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = nn.Parameter(DTensor.from_local(torch.ones(2, 1), mesh, [Shard(1)]))
    term = torch.full((2, 2), 1.0 + dist.get_rank())
    layer.weight.grad = DTensor.from_local(term, mesh, [Partial()])
    return [layer_angle_distance(model, build()).item(), zeta(layer).item()]


def fsdp1_refusals():
    refusals = []
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            build(), device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
        refusals.append(error_of(lambda m=model: Monitor(m, Witness(m.parameters()))))
        refusals.append(error_of(lambda m=model: layer_angle_distance(m.module, m.module)))
    return refusals


def error_of(function):
    try:
        function()
    except (TypeError, ValueError) as error:
        return str(error)
    return "no error"


def main(folder):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    share = slice(4 * rank, 4 * rank + 4)
    results = {scheme: monitored_run(scheme, folder, share) for scheme in SCHEMES}
    results["traffic"] = traffic(share)
    results["resumed"] = resumed_run(folder, share)
    results["unusual"] = unusual_dtensors()
    results["fsdp1"] = fsdp1_refusals()
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
