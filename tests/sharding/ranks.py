"""One rank of a sharded run: python -m tests.sharding.ranks FOLDER RANK SIZE

It saves what it got, for test_sharded.py. The folder may hold what another number of ranks left.
"""

import datetime
import itertools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard, parallel
from torch.utils.data import DataLoader, DistributedSampler

import gengap_fast as gf
from gengap_fast.common.lazy import Lazy, at_home
from gengap_fast.curvature.fitted import record_of
from gengap_fast.gradients.engine import link, ranks
from tests.sharding.problems import CALLS, MODELS, asked, calls_of
from tests.tracking import runs

SHARED = {"distributed": True}
RESUMED = {"batch_size": 2, "max_memory": "400kB"}


def sharded(name, shape=None, **options):
    model, blocks, train, test = MODELS[name]()
    names = ("replicas", "shards") if shape else None
    options["mesh"] = init_device_mesh(
        "cpu", shape or (dist.get_world_size(),), mesh_dim_names=names
    )
    if name == "llama":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
    for module in *blocks, model:
        fully_shard(module, **options)
    return model, train, test


def state_of(model):
    hooks = [(*m._forward_pre_hooks.items(), *m._forward_hooks.items()) for m in model.modules()]
    return hooks, [(id(p), p.requires_grad, p.to_local().tolist()) for p in model.parameters()]


def of_model(name):
    model, train, test = sharded(name)
    before = state_of(model)
    found = {key: call(model, train, test, **SHARED) for key, call in calls_of(name).items()}
    assert state_of(model) == before
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    return found


def of_files(folder, size):
    """Opens what the whole model stored, and stores the same."""
    model, train, test = sharded("resnet")
    gf.fit_curvature(model, train, **SHARED).save(folder / f"curvature-{size}")
    curvature = gf.load_curvature(folder / "curvature-1", model)
    tensors = record_of(curvature).tensors.values()
    held = sum(x.nbytes for x in map(at_home, tensors) if not isinstance(x, Lazy))
    built = gf.build_index(model, train, folder / f"index-{size}", example_bytes=64, **SHARED)
    return {
        "share": held / sum(x.nbytes for x in tensors),
        "scores": gf.influence_scores(model, train, test, curvature=curvature, **SHARED),
        "built": asked(built, train, test, **SHARED),
        "loaded": asked(gf.load_index(folder / "index-1", model), train, test, **SHARED),
    }


def trained(is_probed):
    """Training with accumulation and mixed precision, and the probes' results."""
    model, data = runs.network(), runs.examples()
    options = {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))}
    for module in model[0], model:
        fully_shard(module, **options, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    loader, found = DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False)), {}
    if is_probed:
        probes = {"self": lambda model: gf.self_influence(model, data, **SHARED)}
        monitor = gf.Monitor(model, optimizer, probes=probes, probe_every=[0, 3])
        monitor.track(loader, validation=runs.examples(9))
    runs.train(model, optimizer, loader, epochs=2, together=2)
    if is_probed:
        found = {name: results[0][1] for name, results in monitor.probe_history.items()}
        found["gradient_noise"] = found["gradient_noise"].noise
        assert all(len(results) == 2 for results in monitor.probe_history.values())
    return found, [parameter.to_local().tolist() for parameter in model.parameters()]


def failing(module, number, fail):
    """Fails on rank 1, in the given forward pass."""
    passes = itertools.count()
    module.register_forward_hook(
        lambda *_: fail() if next(passes) == number and dist.get_rank() == 1 else None
    )


def out_of_luck():
    raise RuntimeError("out of luck")


def message_of(call):
    try:
        call()
    except (ValueError, RuntimeError) as error:
        return f"{type(error).__name__}: {error}"


def errors(folder):
    found, mesh = {}, init_device_mesh("cpu", (2,))
    for number in 0, 12, 20:
        model, train, test = sharded("resnet")
        failing(model[1], number, out_of_luck)
        call = CALLS["scores"]
        found[f"pass {number}"] = message_of(lambda: call(model, train, test, **SHARED))  # noqa: B023
    (model, train, test), whole = sharded("resnet"), MODELS["resnet"]()[0]
    curvature, data = gf.fit_curvature(model, train, **SHARED), runs.examples()
    split = parallel.parallelize_module(runs.network(), mesh, {"0": parallel.ColwiseParallel()})
    flat = FullyShardedDataParallel(runs.network(), device_id=torch.device("cpu"))
    writing = fully_shard(nn.EmbeddingBag(9, 3, max_norm=1), mesh=mesh)
    teacher = sharded("resnet")[0]
    ids = torch.arange(8).view(4, 2), torch.arange(4) % 3
    calls = {
        "alone": lambda: gf.gradient_gram(model, train),
        "whole on one": lambda: gf.gradient_gram([model, whole][dist.get_rank()], train, **SHARED),
        "real steps": lambda: gf.relative_similarity(model, train, lr=0.1, **SHARED),
        "report": lambda: gf.report(model, train, test, path=folder / "page.html"),
        "spread": lambda: gf.self_influence(whole, train, curvature=curvature),
        "tensor parallel": lambda: gf.gradient_gram(split, data, **SHARED),
        "fsdp1": lambda: gf.gradient_gram(flat, data, **SHARED),
        "teacher": lambda: gf.gradient_gram(
            model, train, forward=lambda m, x: m(x) - teacher(x), **SHARED
        ),
        "writing": lambda: gf.gradient_gram(writing, ids, **SHARED),
    }
    found |= {name: message_of(call) for name, call in calls.items()}
    before, ranks._SILENT_SECONDS = ranks._SILENT_SECONDS, 1
    found["saved by one"] = dist.get_rank() or message_of(lambda: curvature.save(folder / "one"))
    ranks._SILENT_SECONDS = before
    dist.barrier()
    curvature.save(folder / "by all")
    return found


def without_room(owner, name, number):
    """The scores, after rank 1 has run out of memory in the given call of a function."""
    calls, function = itertools.count(), getattr(owner, name)

    def short(*args):
        if next(calls) == number and dist.get_rank():
            raise torch.OutOfMemoryError
        return function(*args)

    with mock.patch.object(owner, name, short), warnings.catch_warnings(record=True) as caught:
        scores = CALLS["scores"](*sharded("resnet"), **SHARED)
    assert not dist.get_rank() or any("ran out of memory" in str(one.message) for one in caught)
    return scores


def other_layouts():
    def by_columns(parameter):
        return Shard(1) if parameter.ndim > 1 and parameter.shape[1] % 2 == 0 else None

    layouts = {"replicas": {"shape": (2, 1)}, "columns": {"shard_placement_fn": by_columns}}
    layouts["kept whole"] = {"shape": (1, 2), "reshard_after_forward": False}
    found = {}
    for name, options in layouts.items():
        model, train, test = sharded("llama", **options)
        with torch.no_grad():
            model(input_ids=train[0]["input_ids"][None])
        found[name] = CALLS["gram"](model, train, test, **SHARED)
    return found


def resumed(folder, dies):
    """Rank 1 dies once the folder holds a tile."""
    model, train, _ = sharded("resnet")
    if dies and dist.get_rank():
        model.register_forward_hook(lambda *_: os._exit(0) if any(folder.glob("tile-*")) else None)
    return gf.influence_scores(model, train, train, resume_dir=folder, **RESUMED, **SHARED)


def main(folder, rank, size):
    place = {"init_method": f"file://{folder}/group-{size}", "rank": rank, "world_size": size}
    dist.init_process_group("gloo", **place, timeout=datetime.timedelta(seconds=60))
    # So that these small models are fetched in several bundles.
    link._BUNDLE_BYTES = 6000 if size == 2 else 12_000
    found = {name: of_model(name) for name in MODELS} | {"files": of_files(folder, size)}
    (found["probes"], probed), (_, plain) = trained(True), trained(False)
    found["same bits"] = probed == plain
    if size == 2:
        found |= {"errors": errors(folder), "layouts": other_layouts()}
        found["short"] = without_room(link._Letter, "blank", 1)
    else:
        found["resumed"] = resumed(folder / "resume", dies=False)
    torch.save(found, folder / f"rank-{rank}-of-{size}")
    if size == 2:
        (folder / "survivor").write_text(message_of(lambda: resumed(folder / "resume", dies=True)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
