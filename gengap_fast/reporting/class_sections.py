"""The sections of a report that go by class."""

from collections import Counter
from dataclasses import replace
from typing import Any

from gengap_fast.metrics.distributional import feature_calibration
from gengap_fast.metrics.elasticity import kernelized_similarity
from gengap_fast.reporting.axes import shortened
from gengap_fast.reporting.page import Block, Table, drawn
from gengap_fast.reporting.plots import plot_similarity_by_class
from gengap_fast.reporting.subject import Subject

_MOST_UNFOLDED_CLASSES = 20
_LONGEST_TICK = 21


def elasticity(subject: Subject) -> list[Block]:
    labels, _ = subject.test.require_classes()
    # The margin, also for one logit, so that signs mean the same under any head.
    examples = subject.test.labelled(subject.settings.loss)
    options = subject.settings.options._asdict()
    similarity = kernelized_similarity(subject.model, examples, of="margin", **options).cpu()
    classes, same = labels.unique(), labels[:, None] == labels
    ticks = _ticks(subject, classes)
    picture = drawn(
        lambda ax: plot_similarity_by_class(similarity, labels, ticks, ax),
        "S_ker between test examples, in the order of their classes",
        _square(ticks),
    )
    means = {
        "within classes": similarity[same.clone().fill_diagonal_(False)],
        "between classes": similarity[~same],
    }
    rows = [[name, values.double().mean()] for name, values in means.items() if len(values)]
    return [
        picture,
        *[Table("Pairs of different examples", ["pairs", "mean S_ker"], rows)] * bool(rows),
    ]


def sensitivity(subject: Subject) -> list[Block]:
    found = subject.sensitivity()
    across, down = (_ticks(subject, c) for c in (found.train_classes, found.test_classes))
    picture = drawn(
        replace(found, train_classes=across, test_classes=down).plot,
        "Mean influence of each training class on each test class",
        _square(max(across, down, key=len)),
    )
    sources, rows = [int(label) for label in found.train_classes], []
    labels, predictions = subject.test.require_classes()
    for label, column in zip(map(int, found.test_classes), found.matrix.T.tolist(), strict=True):
        others = dict(zip(sources, column, strict=True))
        own, error = others.pop(label, None), (predictions[labels == label] != label).double()
        rival = max(others, key=others.__getitem__, default=None)
        names = subject.names([label] if rival is None else [label, rival])
        rows.append(
            [
                names[0],
                len(error),
                error.mean(),
                own,
                "".join(names[1:]),
                max(others.values(), default=None),
            ]
        )
    header = ["test class", "examples", "error", "from itself", "strongest other", "from that"]
    return [
        picture,
        f"The largest score, sup β, is {found.sup_beta:.3g}. The largest mean of one training "
        f"example's, sup E β, is {found.ratio:.3g} times smaller.",
        Table("Each class", header, rows, len(rows) > _MOST_UNFOLDED_CLASSES),
        *sampling_caveat(subject),
    ]


def calibration(subject: Subject) -> list[Block]:
    (labels, _), (_, predictions) = subject.train.require_classes(), subject.test.require_classes()
    found = feature_calibration(None, labels, predictions, seed=subject.settings.seed)
    ticks = _ticks(subject, found.classes)

    def draw(ax: Any) -> None:
        replace(found, classes=ticks).plot(ax).margins(x=0.01, y=0.25)
        ax.legend(["training labels", "test predictions"], loc="upper left", ncols=2)

    size = max(6, _square(ticks)[0]), 3.2 + _tick_inches(ticks)
    return [
        drawn(draw, "Each class's share of the training labels and of the test predictions", size),
        f"The total variation is {found.tv:.3g}. Sampling alone gives {found.null_tv:.3g}.",
    ]


def sampling_caveat(subject: Subject) -> list[Block]:
    caveat = (
        "These scores are rough. Only the sample is scored, and the curvature fitted on it. They "
        f"are scaled to a training set of {subject.train.total:,}, and can still be several times "
        "the whole set's."
    )
    return [caveat] if subject.train.is_sampled else []


def _ticks(subject: Subject, classes: Any) -> tuple[str, ...]:
    ticks = [shortened(name, _LONGEST_TICK) for name in subject.names(classes)]
    counts = Counter(ticks)
    return tuple(
        t if counts[t] == 1 else f"{t} ({c})" for t, c in zip(ticks, map(int, classes), strict=True)
    )


def _tick_inches(ticks: tuple[str, ...]) -> float:
    return 0.07 * max(map(len, ticks))


def _square(ticks: tuple[str, ...]) -> tuple[float, float]:
    """Large enough to name each of a hundred classes."""
    side = max(4.3, 0.15 * len(ticks)) if len(ticks) <= 100 else 9
    return side + 1.2 + _tick_inches(ticks), side + _tick_inches(ticks)
