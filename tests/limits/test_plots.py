"""Each size at which a plot leaves out, shortens or averages, from both sides."""

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import gengap_fast as gf
from gengap_fast.plotting.history import plot_history
from gengap_fast.plotting.plots import plot_similarity_by_class
from tests.limits.problems import around
from tests.oracles import assert_close


@pytest.fixture
def ax():
    return Figure().subplots()


def texts(labels):
    return [label.get_text() for label in labels]


def first_neighbours(questions, k):
    return gf.TopInfluences(torch.arange(k).repeat(questions, 1), torch.rand(questions, k))


@pytest.mark.parametrize("count", around(64, 400))
def test_a_similarity_has_400_cells_a_side_and_is_read_64_rows_at_a_time(count, ax):
    """Of 401 examples, the first two share a cell."""
    similarity, labels = torch.randn(count, count).double(), torch.arange(count) % 3
    plot_similarity_by_class(similarity, labels, labels.unique(), ax)
    means = torch.eye(count).double()[sorted(range(count), key=lambda row: row % 3)]
    means = torch.cat([means[:2].mean(0, True), means[2:]]) if count > 400 else means
    assert_close(torch.tensor(ax.images[0].get_array().data), means @ similarity @ means.T, 1e-12)


@pytest.mark.parametrize(("count", "step"), [(80, 1), (81, 2)])
def test_80_layers_are_named(count, step, ax):
    a, b = ({f"w{k}": torch.randn(2, 2) for k in range(count)} for _ in range(2))
    (geometry := gf.layer_geometry(a, b)).plot(ax)
    assert [bar.get_width() for bar in ax.patches] == geometry.distance.tolist()
    assert texts(ax.get_yticklabels()) == [f"w{k}" for k in range(0, count, step)]
    assert ax.get_yticks().tolist() == list(range(0, count, step))


@pytest.mark.parametrize("length", around(60))
def test_a_name_has_60_characters(length, ax):
    name = "a" * 30 + "z" * (length - 30)
    gf.layer_geometry({name: torch.randn(2, 2)}, {name: torch.randn(2, 2)}).plot(ax)
    assert texts(ax.get_yticklabels()) == [name if length == 60 else "a" * 29 + "…" + "z" * 29]


@pytest.mark.parametrize(("classes", "step"), [(15, 1), (16, 2)])
def test_a_calibration_has_30_ticks(classes, step, ax):
    labels = torch.arange(classes)
    gf.feature_calibration(labels, labels, labels % 2).plot(ax)
    named = list(range(0, classes, step))
    assert texts(ax.get_xticklabels()) == 2 * list(map(str, named))
    assert ax.get_xticks().tolist() == named + [classes + 1 + label for label in named]


@pytest.mark.parametrize(("probes", "steps"), [(8, 100), (9, 101)])
def test_a_history_has_8_probes_and_marks_100_steps(probes, steps, ax):
    history = {"step": torch.arange(steps), "zeta": torch.ones(steps)}
    curves = {f"p{k}": [(s, k) for s in range(steps)] for k in range(probes)}
    plot_history(history, curves, None, (), ax)
    below = ax.figure.axes[1:]
    assert [list(own.lines[0].get_ydata()) for own in below] == [[k] * steps for k in range(8)]
    assert below[-1].get_title("left") == "p7" + " (1 more are in probe_history)" * (probes > 8)
    assert {own.lines[0].get_marker() for own in ax.figure.axes} == {"." * (steps == 100)}


@pytest.mark.parametrize("shape", [(200, 50), (201, 50), (200, 51)])
def test_a_retraining_has_200_runs_and_50_questions(shape, ax):
    keep, values, scores = torch.rand(shape[0], 3), torch.randn(shape), torch.randn(3, shape[1])
    (retraining := gf.Retraining(keep, values)).plot(ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == values[:200, :50].tolist()
    assert ("first [200, 50]" in ax.get_title()) == (shape != (200, 50))
    points = retraining.plot(Figure().subplots(), scores=scores).lines[0].get_xydata()
    # The mean is that of all the runs.
    changes = [(side - side.mean(0))[:200, :50].flatten() for side in (-keep @ scores, values)]
    assert_close(torch.tensor(points), torch.stack(changes, 1), 1e-6)


@pytest.mark.parametrize("questions", around(8))
def test_8_questions_get_a_curve(questions, ax):
    top = first_neighbours(questions, 3)
    assert [list(line.get_ydata()) for line in top.plot(ax).lines] == top.scores[:8].tolist()
    assert ("first 8 of 9" in ax.get_title()) == (questions > 8)
    ax = gf.TrainingInfluence(top.scores.T, nn.Identity()).plot(Figure().subplots())
    curves = [line.get_ydata().tolist() for line in ax.lines[:-1]]
    assert curves == [sorted(row, reverse=True) for row in top.scores[:8].tolist()]


@pytest.mark.parametrize("k", around(10))
def test_a_question_stands_beside_10_pictures(k, ax):
    images = torch.eye(16).view(16, 1, 4, 4)
    first_neighbours(1, k).plot(ax, train=images, test=images[-1:])
    assert [image.get_array()[..., 0].argmax() for image in ax.images] == [15, *range(10)]


@pytest.mark.parametrize("k", around(5))
def test_a_question_stands_beside_5_texts(k, ax):
    first_neighbours(1, k).plot(ax, train=list("abcdef"), test=["z"])
    assert texts(ax.texts)[1::2] == list("zabcde")


@pytest.mark.parametrize(("length", "lines"), [(90, 1), (91, 2), (270, 3), (271, 4)])
def test_a_text_has_270_characters_in_lines_of_90(length, lines, ax):
    text = ("0123456789" * 28)[:length]
    first_neighbours(1, 1).plot(ax, train=["a"], test=[text])
    shown = texts(ax.texts)[1]
    assert "".join(shown.split()) == (text if length <= 270 else f"{text[:135]}…{text[-135:]}")
    assert len(shown.splitlines()) == lines


@pytest.mark.parametrize(("side", "step"), [(128, 1), (129, 2)])
def test_a_picture_has_128_pixels_a_side(side, step, ax):
    images = torch.rand(1, 1, 6, side).double()
    images[0, 0, 0, 0], images[0, 0, 2, 2] = 0, 1
    first_neighbours(1, 1).plot(ax, train=images, test=images)
    assert ax.images[0].get_array()[..., 0].tolist() == images[0, 0, ::step, ::step].tolist()
