import matplotlib.pyplot as plt
import pytest
import torch

from gengap_fast import class_sensitivity, layer_geometry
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
