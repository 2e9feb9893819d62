"""Each formula against a plain transcription of its theorem, and at the edges of its range."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gengap_fast import bounds, class_sensitivity
from tests import zoo

RUN = {"lipschitz": 1.5, "radius": 2.0, "alpha": 0.7, "depth": 3, "max_loss": 4.0}
SIZES = {"n": 500, "batch_size": 20}
GENERAL = {"train_loss": 0.2, "epsilon": 1e-4, "max_loss": 3.0, "n": 5000, "delta": 0.05}


def test_theorems_7_and_1():
    lrs = [0.5, 0.25, 0.25]
    assert bounds.euclidean_convex_stability(lipschitz=3, n=90, lrs=lrs).value == pytest.approx(0.2)
    options = {"alpha": 2, "lipschitz": 3, "n": 900, "batch_size": 5, "lrs": lrs}
    found = bounds.convex_stability(init_norm=7, **options)
    assert (float(found), found.vacuous, found.unmet) == (pytest.approx(0.05), False, ())
    assert "2/smoothness" in bounds.convex_stability(init_norm=7, smoothness=5, **options).unmet[0]
    lost = bounds.convex_stability(init_norm=3, **options)
    assert (lost.value, lost.vacuous, "origin" in lost.unmet[0]) == (math.inf, True, True)
    assert json.loads(json.dumps(lost.to_dict(), allow_nan=False))["value"] is None


@pytest.mark.parametrize("steps", [1, 2, 10, 60])
@pytest.mark.parametrize("size", [1e-3, 1, 100])
def test_theorems_4_and_5(steps, size):
    zetas, lrs = (size * torch.rand(steps).double()).tolist(), torch.rand(steps).tolist()
    scale = 2 * 1.5 * 2.0 * 0.7**3
    five = {
        t0: scale * sum(lrs[t] * zetas[t] for t in range(t0, steps)) + 4 * 20 * t0 / 500
        for t0 in range(1, 26)
    }
    found = bounds.nonsmooth_stability(zetas=zetas, lrs=lrs, **RUN, **SIZES)
    assert found.value == pytest.approx(min(five.values()), rel=1e-12)
    assert found.terms["t0"] == min(five, key=five.get)
    assert "estimate" in found.unmet[0]
    four = [
        20 * scale / (480 * 0.8) * ((steps - 1) / (t0 - 1)) ** (0.5 * 0.8) * sum(zetas[t0:])
        + 4 * 20 * t0 / 500
        for t0 in range(2, 26)
    ]
    found = bounds.smooth_stability(zetas=zetas, c=0.5, smoothness=0.8, **RUN, **SIZES)
    assert found.value == pytest.approx(min(four), rel=1e-12)


def test_theorem_4_checks_its_rates():
    options = {"zetas": [1] * 4, "c": 1, "smoothness": 1, **RUN, **SIZES}
    assert len(bounds.smooth_stability(lrs=[9, 1, 1 / 2, 1 / 3], **options).unmet) == 1
    assert "lrs[3]" in bounds.smooth_stability(lrs=[9, 1, 1 / 2, 1 / 2], **options).unmet[1]


def test_theorems_2_and_6():
    # 0.2001 + 4·sqrt(ln 20 / 10⁴), and 0.2 + sqrt(36 / 250).
    assert bounds.uniform_stability_bound(**GENERAL).value == pytest.approx(0.26933273530)
    found = bounds.average_stability_bound(**GENERAL)
    assert (found.value, found.vacuous) == (pytest.approx(0.57947331922), False)
    epsilon = bounds.nonsmooth_stability(zetas=[1], lrs=[1], **RUN, **SIZES)
    assert bounds.average_stability_bound(**GENERAL | {"epsilon": epsilon}).unmet == epsilon.unmet


def test_theorem_3_finds_the_least_of_a_fine_grid():
    loss, epsilon, largest = lambda a: np.exp(-a), lambda a: 1e-6 * a, lambda a: 1 + a
    a, n = np.geomspace(1e-3, 100, 200_001), 40_000
    price = 2 * np.log(2**0.5 * (2 + np.log2(100) - np.log2(a))) + np.log(1 / 0.1)
    values = loss(a / 2) + epsilon(a) + (2 * n * epsilon(a) + largest(a)) * np.sqrt(price / 2 / n)
    found = bounds.best_alpha_bound(
        train_loss=loss, epsilon=epsilon, max_loss=largest, max_alpha=100, n=n, delta=0.1
    )
    assert found.value == pytest.approx(values.min(), rel=1e-7)
    assert (found.terms["alpha"], found.unmet) == (pytest.approx(a[values.argmin()], rel=1e-3), ())


def test_locally_elastic_bounds():
    options = {"max_loss": 2, "delta": 0.1, "eta": 0.5}
    found = bounds.locally_elastic_bound(sup_mean_beta=1e-4, n=10_000, **options)
    assert found.value == pytest.approx(
        2e-4 + 2 * (2 + 0.5 + 2) * math.sqrt(2 * math.log(20) / 1e4)
    )
    measured = class_sensitivity(zoo.mlp(), zoo.labelled(40, 6), zoo.labelled(9, 6))
    elastic, uniform = bounds.sensitivity_bounds(measured, **options)
    b, beta = 40 * float(measured.sup_mean_beta), float(measured.sup_beta)
    assert elastic.value == pytest.approx(b / 20 + 2 * (2 * b + 2.5) * math.sqrt(math.log(20) / 20))
    assert uniform.value == pytest.approx(
        2 * beta + (160 * beta + 2) * math.sqrt(math.log(10) / 80)
    )
    constants = {"train_lipschitz": 1, "test_lipschitz": 2, "lipschitz": 3, "smoothness": 4}
    found = bounds.locally_elastic_sgd_stability(**constants, c=0.5, steps=1000, n=301)
    assert found.value == pytest.approx(1.5 / 300 * (0.5 * 4 * 2 * 1000**2) ** (1 / 3))


def test_tau():
    assert bounds.layer_tau(4).tolist() == [1] * 4
    # c₁ = 3·2 and c₂ = 3·6², so the squares have B = 6, 108 and L = 12, 216.
    found = bounds.layer_tau(3, activation="square", alpha=3, radius=2)
    assert found.tolist() == pytest.approx([12 * 216, 6 * 216, 6 * 108])
    found = bounds.layer_tau(3, activation=["relu", "square"], alpha=[2, 5, 1])
    assert found.tolist() == pytest.approx([20, 20, 10])


EXTREME = st.sampled_from([5e-324, 1e-200, 1e-3, 1.0, 1e3, 1e200, 1.7e308])


@given(st.lists(st.tuples(*[EXTREME] * 6), min_size=20, max_size=20), st.booleans())
def test_no_bound_is_ever_nan(cases, with_zeros):
    for a, b, c, d, e, f in cases:
        steps = [a, b * (not with_zeros), b * (not with_zeros)]
        run = {"lipschitz": c, "radius": d, "alpha": e, "depth": 500, "max_loss": f, **SIZES}
        general = {"train_loss": a, "epsilon": b, "max_loss": c, "n": 10, "delta": min(d, 0.5)}
        sgd = {
            "train_lipschitz": a,
            "test_lipschitz": b,
            "lipschitz": max(a, b),
            "steps": 9,
            "n": 9,
        }
        found = [
            bounds.euclidean_convex_stability(lipschitz=c, n=5, lrs=steps, smoothness=d),
            bounds.convex_stability(alpha=c, lipschitz=d, init_norm=e, lrs=steps, **SIZES),
            bounds.nonsmooth_stability(zetas=steps, lrs=steps, **run),
            bounds.smooth_stability(zetas=steps, c=a, smoothness=b, **run),
            bounds.uniform_stability_bound(**general),
            bounds.average_stability_bound(**general),
            bounds.locally_elastic_bound(sup_mean_beta=a, max_loss=b, eta=c, n=9, delta=0.1),
            bounds.locally_elastic_sgd_stability(smoothness=c, c=d, **sgd),
        ]
        assert [x.name for x in found if not x.value >= 0] == []


def test_a_huge_factor_and_a_tiny_one_cancel():
    run = RUN | {"alpha": 10.0, "depth": 400, "lipschitz": 1e-200, "radius": 1e-200, "max_loss": 10}
    found = bounds.nonsmooth_stability(zetas=[1, 1], lrs=[1, 1], n=1, batch_size=1, **run)
    assert found.terms["drift"] == pytest.approx(2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lrs": [0.1, -0.1]}, r"lrs\[1\] is -0.1"),
        ({"zetas": [1, math.nan]}, r"zetas\[1\] is nan"),
        ({"lrs": [0.1]}, "different lengths, 2 and 1"),
        ({"steps": [0, 10]}, "gaps"),
        ({"steps": [1, 2]}, "gaps"),
        ({"batch_size": 501}, "more than the n=500"),
        ({"zetas": [], "lrs": []}, "empty"),
        ({"lrs": 0.1}, "one number for each step"),
        ({"alpha": 0}, "alpha must be"),
    ],
)
def test_a_bad_run_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        bounds.nonsmooth_stability(**{"zetas": [1, 1], "lrs": [1, 1], **RUN, **SIZES} | change)


@pytest.mark.parametrize("delta", [0, 1, -0.1, 5, math.nan])
@pytest.mark.parametrize(
    "theorem", [bounds.uniform_stability_bound, bounds.average_stability_bound]
)
def test_delta_lies_between_0_and_1(theorem, delta):
    with pytest.raises(ValueError, match="delta must be a number above 0 and below 1"):
        theorem(**GENERAL | {"delta": delta})
