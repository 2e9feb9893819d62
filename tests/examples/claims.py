"""What each script's table must show, even at a small scale. A table is `[row][column]`."""

import pytest


def agreement(table):
    for row in table.values():
        assert row["training accuracy"] > 0.95
        assert abs(row["agreement"] - row["accuracy"]) < 0.15
    assert table["RBF SVM, C = 1000"]["accuracy"] > 0.8


def calibration(table):
    assert [row["training error"] for row in table.values()] == [0, 0, 0]
    noise, shares = table["Noise in one class"], table["Constant calibration"]
    assert noise["flipped in training"] > 0.2
    assert noise["flipped in testing"] == pytest.approx(noise["flipped in training"], abs=0.15)
    assert abs(noise["rise in the others' error"]) < 0.05
    assert shares["total variation"] < shares["equal shares"]


def class_retraining(table):
    for name, row in table.items():
        least = 0.4 if name.endswith("influence_scores") else 0.95
        assert row["correlation with retraining"] > least
        assert row["own class over others"] > 2
        if name.endswith("training_influence"):
            real = table[name.replace("training_influence", "retraining")]
            assert row["sup β"] == pytest.approx(real["sup β"], rel=0.2)


def class_sensitivity(table):
    for row in table.values():
        assert row["own class over others"] > 2
        assert row["ratio"] == pytest.approx(row["sup β"] / row["sup E β"], rel=1e-5)
        assert row["ratio"] > 5


def clustering(table):
    assert min(table["0 and 6, beside 3"].values()) > 0.9


def fact_tracing(table):
    """The questions share more words with the other rows than with their facts."""
    assert table.pop("the model")["answers rightly, %"] == 100
    assert table.pop("word overlap")["right fact first, %"] == 0
    assert [row["right fact first, %"] for row in table.values()] == [100] * 5


def random_labels(table):
    assert table.pop("Rademacher complexity")["at least"] > 0.9
    assert [row["training error"] for row in table.values()] == [0] * 6
    for case in ("label noise 0", "shuffled pixels"):
        assert table[case]["test error"] < 0.3
    for case in ("label noise 1", "random pixels", "gaussian pixels"):
        assert table[case]["test error"] > 0.8
    assert 1 < table["label noise 1"]["over true labels'"] < 5


def scoreboard(table):
    """In so short a run, the higher rate moves the weights further and opens the larger gap."""
    assert all(-1 <= tau <= 1 for row in table.values() for tau in row.values())
    assert table["d(f, start)"]["rates"] == table["Σ λ·ζ"]["rates"] == 1
    assert table["training loss (baseline)"]["rates"] == -1
    assert table["noise rate (baseline)"]["at equal noise"] == 0
    assert set(table["VC dimension"].values()) == {0}


def sizes(table):
    row = table["digits-by-other-writers"]
    assert row["over noise"] > 2
    assert 1 / 2.5 < row["default: size"] < 2.5 < row["EK-FAC: size"]
    assert row["default: LDS"] > 0.5


def torus(table):
    for name, row in table.items():
        correlation = row["correlation with distance"]
        assert correlation < -0.7 if name.startswith("ReLU") else abs(correlation) < 0.3


def trust(table):
    row = table["mlp-gelu: training_influence"]
    assert row["LDS, 2% out"] > 0.85
    assert row["slope, 2% out"] == pytest.approx(1, abs=0.1)


def twin_bounds(table):
    sgd = table["SGD, noise 0"]
    assert 0 < 100 * sgd["d of the control"] < sgd["d"]
    # Both bounds are vacuous.
    assert all(min(row["normalized bound"], row["Euclidean bound"]) > 1 for row in table.values())


def zeta(table):
    by_rate = [table[f"rate {lr}"]["ζ"] for lr in (0.05, 0.1, 0.5)]
    assert by_rate[0] > by_rate[1] > by_rate[2] > 0
    assert table["noise 0.3"]["ζ"] > table["noise 0"]["ζ"] == by_rate[1]
