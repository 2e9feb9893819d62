import matplotlib.pyplot as plt
import pytest
import torch
from matplotlib.figure import Figure

from benchmarks.timing import with_peak_memory
from gengap_fast import (
    agreement,
    class_sensitivity,
    distributional_gap,
    feature_calibration,
    layer_geometry,
    randomization_test,
    twin_runs,
)
from gengap_fast.plotting.plots import plot_similarity_by_class
from tests import zoo

AWKWARD_NAME = r"$\notacommand{$ <b>"


@pytest.fixture(autouse=True)
def _closed_afterwards():
    yield
    plt.close("all")


def texts(labels):
    return [label.get_text() for label in labels]


def test_the_heat_map_has_test_classes_on_its_vertical_axis():
    data = zoo.labelled(6, 6)
    result = class_sensitivity(zoo.mlp(), data, data, test_groups=[AWKWARD_NAME, "z"] * 3)
    ax = result.plot()
    ax.figure.canvas.draw()
    assert ax.images[0].get_array().tolist() == result.matrix.T.tolist()
    assert (texts(ax.get_xticklabels()), ax.get_xlabel()) == (["0", "1", "2"], "training class")
    assert (texts(ax.get_yticklabels()), ax.get_ylabel()) == ([AWKWARD_NAME, "z"], "test class")


def test_layer_distances_draw_on_given_axes():
    a, b = ({AWKWARD_NAME: torch.randn(2, 2), "w": torch.randn(2, 2)} for _ in range(2))
    geometry, ax = layer_geometry(a, b), plt.subplots()[1]
    assert geometry.plot(ax) is ax
    ax.figure.canvas.draw()
    assert [bar.get_width() for bar in ax.patches] == geometry.distance.tolist()
    assert texts(ax.get_yticklabels()) == [AWKWARD_NAME, "w"]


def test_calibration_draws_both_joints_and_keeps_names_as_text():
    names = [AWKWARD_NAME, "z"]
    result = feature_calibration(names * 2, names * 2, ["z", *names, "z"])
    ax = result.plot()
    ax.figure.canvas.draw()
    drawn = ax.images[0].get_array()
    assert drawn[:, :2].tolist() == result.label_joint.tolist()
    assert drawn[:, 3:].tolist() == result.prediction_joint.tolist()
    assert (texts(ax.get_xticklabels()), texts(ax.get_yticklabels())) == (names * 2, names)
    ax = feature_calibration(None, names * 2, ["z"] * 4).plot()
    ax.figure.canvas.draw()
    assert [bar.get_height() for bar in ax.patches] == [0.5, 0.5, 0, 1]


def test_agreement_and_gaps_draw_their_numbers():
    ax = agreement([0, 1, 1, 1], [0, 1, 0, 0], [0, 1, 1, 1]).plot()
    assert ax.lines[0].get_xdata().tolist() == [0.5, 1]
    ax = distributional_gap(([0, 1], [0, 1]), ([0, 1], [0, 0])).plot()
    assert [bar.get_height() for bar in ax.patches] == [0, 0.5]


def test_experiments_draw_their_curves():
    data = zoo.labelled(12, 6)
    options = {"optimizer": torch.optim.Adam, "epochs": 3, "batch_size": 4}
    twins = twin_runs(zoo.mlp(), data, data, pairs=2, control=1e-3, **options)
    drawn = {line.get_label(): line.get_ydata().tolist() for line in twins.plot().lines}
    assert drawn["d(f, g)"] == twins.distance.mean(0).tolist()
    assert drawn["d(f, g) of the control"] == twins.control_distance.mean(0).tolist()
    fits = randomization_test(zoo.mlp(), data, data, **options)
    assert [line.get_ydata().tolist() for line in fits.plot().lines] == fits.curve.tolist()


def test_a_large_similarity_is_drawn_as_means_of_neighbours_in_little_memory():
    labels = torch.arange(4000) % 4
    similarity, ax = (labels[:, None] * 10.0 + labels), Figure().subplots()
    added, _ = with_peak_memory(
        lambda: plot_similarity_by_class(similarity, labels, labels.unique(), ax), labels.device
    )
    assert added is None or added < similarity.nbytes / 2
    blocks = torch.arange(4).repeat_interleave(100)
    assert (ax.images[0].get_array() == (blocks[:, None] * 10 + blocks).numpy()).all()
    assert ax.get_xticks().tolist() == [499.5, 1499.5, 2499.5, 3499.5]
