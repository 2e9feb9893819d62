"""Runs under torchrun, and saves what each rank got, for test_ranks.py to compare."""

import copy
import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gengap_fast as gf
from tests import stored, zoo
from tests.retraining import loops


def _problem(name="cnn", sizes=(21, 7)):
    torch.manual_seed(0)
    build, shape, *_ = {
        "cnn": (zoo.cnn, (2, 8, 8)),
        "thin": (lambda: nn.Sequential(nn.Linear(70, 5), nn.Tanh(), nn.Linear(5, 3)), (70,)),
        **zoo.AWKWARD,
    }[name]
    return build().double(), *(zoo.labelled(n, *shape) for n in sizes)


def _experts(**options):
    """Each rank's examples go to one expert."""
    model, train, test = _problem("experts", (8, 3))
    train[0][:, 0] = torch.arange(8) - 3.5
    return gf.influence_scores(model, train, test, **options)


def _exact(function, kind, solver):
    def call(**options):
        model, train, test = stored.problem()
        curvature = gf.fit_curvature(model, train, kind=kind, solver=solver, **options)
        data = (train,) if function is gf.self_influence else (train, test)
        return function(
            model, *data, curvature=curvature, damping=None if kind == "ggn" else 3, **options
        )

    return call


def _clustering(restart, **options):
    model, (primary, _), (auxiliary, _) = _problem("thin", (7, 5))
    options |= {"forward": lambda model, x: model(x)[:, :1], "restart": restart}
    return gf.elasticity_clustering(model, primary, auxiliary, n_clusters=2, lr=0.01, **options)


def _restarted(**options):
    """Only the last examples, which rank 1 gets, show that a rule is wrong for this model."""
    model, data = zoo.with_a_late_fault()
    return gf.influence_scores(model, data, data, batch_size=4, **options)


def _trained_again(function, *keep, **options):
    recipe = loops.RECIPE | {"optimizer": loops.OPTIMIZERS["adam"]}
    return function(*loops.problem(), *keep, **recipe, **options)


def _overfitted():
    model, train, test = _problem("thin", (30, 40))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0].double()), train[1]).backward()
        optimizer.step()
    return model, train, test


def _scaled(**options):
    model, train, test = _overfitted()
    curvature = gf.fit_curvature(model, train, held_out=test, **options)
    assert curvature.calibration == "held out"
    return gf.self_influence(model, train, curvature=curvature, **options)


def _landmarks(**options):
    model, train, test = _overfitted()
    fitted = gf.fit_curvature(model, train, kind="kernel", rank=7, held_out=test, **options)
    return gf.influence_scores(model, train, test, curvature=fitted, **options)


SMALL = {"max_memory": 100_000}
KERNEL = {"curvature": "kernel", **SMALL}
CALLS = {
    "gram": lambda **k: gf.gradient_gram(*_problem()[:2], **k),
    "gram in tiles": lambda **k: gf.gradient_gram(*_problem(), **SMALL, **k),
    "ntk": lambda **k: gf.gradient_gram(*_problem(sizes=(5,)), of="all", **k),
    "kernelized": lambda **k: gf.kernelized_similarity(*_problem(), **k),
    "relative": lambda **k: gf.relative_similarity(*_problem(), **k),
    "real steps": lambda **k: gf.relative_similarity(*_problem(sizes=(5, 3)), lr=0.1, **k),
    "negligible steps": lambda **k: gf.kernelized_similarity(*_problem(sizes=(3,)), lr=1e-20, **k),
    "stiffness": lambda **k: gf.stiffness(*_problem(), **k),
    "class stiffness": lambda **k: gf.class_stiffness(*_problem()[:2], **SMALL, **k).matrix,
    "clustering": lambda **k: _clustering(False, **k).similarity,
    "clustering with restarts": lambda **k: _clustering(True, **k).similarity,
    "fallback": lambda **k: torch.tensor(
        len(gf.fallback_parameters(*_problem("custom autograd function")[:2], **k))
    ),
    "scores": lambda **k: gf.influence_scores(*_problem(), **SMALL, **k),
    "kfac": lambda **k: gf.influence_scores(*_problem(), curvature="kfac", **k),
    "thin": lambda **k: gf.influence_scores(*_problem("thin"), **k),
    "thin on each rank only": lambda **k: gf.influence_scores(*_problem("thin", (60, 2)), **k),
    "one example": lambda **k: gf.influence_scores(*_problem(sizes=(1, 1)), **k),
    "experts": _experts,
    "restarted": _restarted,
    "top": lambda **k: gf.top_influences(*_problem(), 4, **SMALL, **k).indices,
    "mean": lambda **k: gf.mean_influence(*_problem(), **k),
    "self": lambda **k: gf.self_influence(*_problem()[:2], **SMALL, **k),
    "sensitivity": lambda **k: gf.class_sensitivity(*_problem(), **SMALL, **k).matrix,
    "sampled": lambda **k: gf.class_sensitivity(*_problem(), per_class=2, **k).stderr,
    "cosines": lambda **k: gf.influence_scores(*_problem(), normalize=True, of="margin", **k),
    "tokens": lambda **k: gf.token_influence(*_problem(), **SMALL, **k),
    "similarity": lambda **k: gf.class_similarity(*_problem("thin", (99,)), **k).matrix,
    "retrain": lambda **k: _trained_again(gf.retrain, 1 - torch.eye(5, 11), repeats=2, **k).values,
    "training influence": lambda **k: _trained_again(gf.training_influence, **k).scores,
    "kernel": lambda **k: gf.influence_scores(*_problem(), **KERNEL, **k),
    "kernel for one": lambda **k: gf.mean_influence(*_problem(sizes=(9, 1)), **KERNEL, **k),
    "kernel self": lambda **k: gf.self_influence(*_problem()[:2], **KERNEL, **k),
    "kernel classes": lambda **k: gf.class_sensitivity(*_overfitted(), **KERNEL, **k).matrix,
    "landmarks": _landmarks,
    "default classes": lambda **k: gf.class_sensitivity(*_overfitted(), **k).matrix,
    "scaled": _scaled,
    "noise": lambda **k: gf.gradient_noise(*_problem()[:2], **k).layer_noise,
    "sharpness": lambda **k: gf.sharpness(*stored.problem()[:2], k=2, **k).eigenvalues,
    "dense ggn": _exact(gf.influence_scores, "ggn", "dense"),
    "dense hessian": _exact(gf.self_influence, "hessian", "dense"),
    "iterative ggn": _exact(gf.mean_influence, "ggn", "iterative"),
    "iterative hessian": _exact(gf.influence_scores, "hessian", "iterative"),
    "iterative self": _exact(gf.self_influence, "hessian", "iterative"),
}


def indexed(folder, **options):
    """The estimates, the exact top scores, and how many examples the build ran."""
    (model, train, test), seen = _problem("thin", (640, 5)), []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    index = gf.build_index(model, train, folder, example_bytes=32, **options)
    count, top = sum(seen), index.top(test, 3, train=train, **options)
    return index.scores(test, **options), top.scores, count


def examples_run(**options):
    model, train, test = _problem("thin", (600, 20))
    seen = []
    model.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    gf.class_sensitivity(model, train, test, curvature="ekfac", **options)
    return sum(seen)


def _faults(rank):
    """Each goes wrong on one rank alone."""
    model, train, test = _problem()

    def scores(model=model, train=train, **options):
        return gf.influence_scores(model, train, test, distributed=True, **SMALL, **options)

    def failing_at(call):
        calls = iter(range(10**6))

        def forward(model, x):
            if rank and next(calls) == call:
                raise RuntimeError("out of luck")
            return model(x)

        return lambda: scores(forward=forward)

    other = copy.deepcopy(model)
    other[0].weight.data += rank
    smoothed = nn.CrossEntropyLoss(label_smoothing=rank / 2)
    fitted = gf.fit_curvature(model, train, loss=smoothed)
    second_call = gf.mean_influence if rank else gf.influence_scores
    return {
        **{f"in pass {call}": failing_at(call) for call in (0, 9, 17, 24)},
        "argument": lambda: scores(damping=-1 if rank else 1),
        "model": lambda: gf.relative_similarity(
            None if rank else model, train, lr=1, distributed=True
        ),
        "setting": lambda: scores(damping=1 + rank),
        "weights": lambda: scores(other),
        "data": lambda: scores(train=[part[rank::2] for part in train]),
        "loss": lambda: scores(loss=smoothed),
        "curvature": lambda: scores(train=test, curvature=fitted, n_train=99),
        "call": lambda: second_call(model, train, test, distributed=True),
        "folder": lambda: scores(resume_dir=Path(__file__)),
    }


def _resumed(rank, folder):
    """Started by one process, and finished by two that share no folder."""
    own = folder / f"resume{rank}"
    if rank == 0:
        CALLS["scores"](resume_dir=own)
        for file in [*sorted(own.glob("tile-*"))[1::2], own / "stage-curvature.safetensors"]:
            file.unlink()
    return CALLS["scores"](resume_dir=own, distributed=True)


def _under_ddp(rank, folder):
    model, train, _ = _problem()
    wrapped = nn.parallel.DistributedDataParallel(model)
    model[1].running_mean += rank
    before = model[1].running_mean.clone()
    gram = gf.gradient_gram(wrapped, train, distributed=True)
    assert torch.equal(model[1].running_mean, before)
    gf.fit_curvature(wrapped, train, distributed=True).save(file := folder / f"curvature{rank}")
    gf.self_influence(wrapped, train, curvature=gf.load_curvature(file, wrapped), distributed=True)
    return gram


def main(folder):
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
    rank, errors = dist.get_rank(), {}
    # First, so that the calls below show that the group is still of use.
    for name, call in _faults(rank).items():
        try:
            call()
        except Exception as error:
            errors[name] = f"{type(error).__name__}: {error}"
    results = {name: call(distributed=True) for name, call in CALLS.items()}
    results |= {"resumed": _resumed(rank, folder), "ddp": _under_ddp(rank, folder)}
    results |= {"errors": errors, "examples run": examples_run(distributed=True)}
    results["index"] = indexed(folder / "index", distributed=True)
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
