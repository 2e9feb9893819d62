"""Every public call that takes a model and data, with default options, on a `kinds.Problem`.

Each entry sets up what its call needs, which is not timed, and returns the call.
"""

import functools
import tempfile
from pathlib import Path

import torch

import gengap_fast as gf

RECIPE = {"optimizer": lambda p: torch.optim.SGD(p, 0.01, 0.9), "epochs": 1, "batch_size": 64}


def _on_train(function, **options):
    return lambda p: functools.partial(function, p.model, p.train, **options)


def _on_both(function, **options):
    return lambda p: functools.partial(function, p.model, p.train, p.test, **options)


def _fitted(set_up):
    return lambda p: functools.partial(set_up(p), curvature=gf.fit_curvature(p.model, p.train))


def _in_a_folder(set_up, name):
    def call(function, **options):
        with tempfile.TemporaryDirectory() as folder:
            return function(path=Path(folder, name), **options)

    return lambda p: functools.partial(call, set_up(p))


def _retrain(problem):
    count = len(getattr(problem.train, "dataset", None) or problem.train[1])
    keep = torch.rand(4, count) < 0.9
    return _on_both(gf.retrain, keep=keep, **RECIPE)(problem)


def iterative_ggn(p):
    def call():
        curvature = gf.fit_curvature(p.model, p.train, kind="ggn", solver="iterative")
        return gf.influence_scores(p.model, p.train, p.test, curvature=curvature)

    return call


dense_ggn = _on_train(gf.fit_curvature, kind="ggn", solver="dense")
real_steps = _on_train(gf.relative_similarity, lr=0.01)

CALLS = {
    "gradient_gram": _on_train(gf.gradient_gram),
    "fallback_parameters": _on_train(gf.fallback_parameters),
    "stiffness": _on_train(gf.stiffness),
    "gradient_noise": _on_train(gf.gradient_noise),
    "sharpness": _on_train(gf.sharpness),
    "fit_curvature": _on_train(gf.fit_curvature),
    "influence_scores": _fitted(_on_both(gf.influence_scores)),
    "top_influences": _fitted(_on_both(gf.top_influences, k=5)),
    "mean_influence": _fitted(_on_both(gf.mean_influence)),
    "self_influence": _fitted(_on_train(gf.self_influence)),
    "build_index": _fitted(_in_a_folder(_on_train(gf.build_index), "index")),
    "report": _in_a_folder(_on_both(gf.report), "report.html"),
    "training_influence": _on_both(gf.training_influence, **RECIPE),
    "retrain": _retrain,
}
OF_TEXTS = {
    "token_influence": _fitted(
        lambda p: functools.partial(
            gf.token_influence, p.model, p.test, p.test, n_train=len(p.train.dataset)
        )
    )
}
OF_CLASSIFIERS = {
    "kernelized_similarity": _on_train(gf.kernelized_similarity),
    "relative_similarity": _on_train(gf.relative_similarity),
    "class_similarity": _on_train(gf.class_similarity),
    "class_stiffness": _on_train(gf.class_stiffness),
    "class_sensitivity": _on_both(gf.class_sensitivity),
    "randomization_test": _on_both(gf.randomization_test, **RECIPE),
    "twin_runs": _on_both(gf.twin_runs, **RECIPE),
}
OF_CHAINS = {
    "normalized_loss": _on_train(gf.normalized_loss),
    "network_constants": _on_train(gf.bounds.network_constants),
    "spectral_margin_bound": _on_train(gf.bounds.spectral_margin_bound, margin=1),
    "vc_bound": _on_train(gf.bounds.vc_bound),
    "pac_bayes_bound": _on_train(gf.bounds.pac_bayes_bound),
}
