"""The scoreboard's measures of one trained model. For each, larger should mean a larger gap."""

import torch
import torch.nn.functional as F

from gengap_fast import (
    bounds,
    class_sensitivity,
    class_stiffness,
    gradient_gram,
    layer_angle_distance,
    layer_geometry,
    monitored_bound,
    normalized_loss,
    relative_similarity,
    self_influence,
)

USES_TEST_DATA = " †"
_PAIRED = 500


def from_the_run(monitor, model, start, train, batch_size):
    history = monitor.history
    return {
        "steps to fit (baseline)": len(history["step"]),
        "d(f, start)": layer_angle_distance(start, model),
        "Euclidean distance from the start": layer_geometry(start, model).euclidean.norm(),
        "mean ζ": history["zeta"].mean(),
        "Σ λ·ζ": history["lr"] @ history["zeta"],
        "monitored bound": monitored_bound(monitor, train, batch_size=batch_size),
    }


def from_the_weights(model, start, train):
    return {
        "training loss (baseline)": F.cross_entropy(model(train[0]), train[1]).detach(),
        "normalized loss": normalized_loss(model, train),
        "VC dimension": bounds.vc_dimension(model, train),
        "spectral margin bound": bounds.spectral_margin_bound(model, train, start=start, margin=1),
        "PAC-Bayes bound": bounds.pac_bayes_bound(model, train, start=start, samples=20),
    }


def from_gradients(model, train, test):
    some, others = ([part[:_PAIRED] for part in side] for side in (train, test))
    same = some[1][:, None] == some[1]
    elasticity = relative_similarity(model, some).fill_diagonal_(torch.nan)
    sensitivity = class_sensitivity(model, train, others)
    return {
        "squared gradient norm": gradient_gram(model, some).diagonal().mean(),
        "stiffness within classes, negated": -class_stiffness(model, some).matrix.diag().nanmean(),
        "S_rel between over within classes": elasticity[~same].mean() / elasticity[same].nanmean(),
        "mean self-influence": self_influence(model, train).mean(),
        "mean memorization": self_influence(model, train, curvature="kernel").mean(),
        f"sup β{USES_TEST_DATA}": sensitivity.sup_beta,
        f"sup E β{USES_TEST_DATA}": sensitivity.sup_mean_beta,
    }


def from_twins(twins):
    """The example that is swapped in is a spare one, and none of the test set's."""
    return {
        "twin d(f, g)": twins.distance[0, -1],
        "twin bound, normalized": twins.bound,
        "twin bound, Euclidean": twins.euclidean_bound,
    }
