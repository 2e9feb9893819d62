"""The sections of a report that go by class."""

from collections import Counter
from dataclasses import replace
from typing import Any

from gengap_fast.curvature.held_out import sizes_note
from gengap_fast.metrics.distributional import feature_calibration
from gengap_fast.metrics.sensitivity import ClassSensitivity
from gengap_fast.metrics.similarity import class_similarity
from gengap_fast.plotting.axes import shortened
from gengap_fast.reporting.page import Block, Table, drawn
from gengap_fast.reporting.subject import MeasuredData, Subject

_MOST_UNFOLDED_CLASSES = 20
_LONGEST_TICK = 21


def elasticity(subject: Subject) -> list[Block]:
    labels, _ = subject.test_sample.require_classes()
    # The margin, also for one logit, so that signs mean the same under any head.
    examples = subject.test_sample.labelled(subject.settings.loss)
    options = subject.settings.options._asdict()
    found = class_similarity(subject.model, examples, of="margin", **options)
    subject.results["class_similarity"] = found
    ticks, sizes = _ticks(subject, found.classes), labels.unique(return_counts=True)[1]
    picture = drawn(replace(found, classes=ticks).plot, "The mean S_ker by class", _square(ticks))
    pairs, own = sizes.outer(sizes) - sizes.diag(), sizes.diag() > 0
    totals = found.matrix.cpu().double().nan_to_num() * pairs
    rows = [
        [name, totals[cells].sum() / pairs[cells].sum()]
        for name, cells in (("within classes", own), ("between classes", ~own))
        if pairs[cells].any()
    ]
    return [
        picture,
        *[Table("Pairs of different examples", ["pairs", "mean S_ker"], rows)] * bool(rows),
        *_sampling_notes(subject, test=subject.test_sample),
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
        _suprema(found),
        Table("Each class", header, rows, len(rows) > _MOST_UNFOLDED_CLASSES),
        subject.caveat() if found.calibration is None and found.kind != "kernel" else _sizes(found),
        *_sampling_notes(subject, train=subject.train_sample, test=subject.test_sample),
    ]


def _sizes(found: ClassSensitivity) -> str:
    source = "the kernel" if found.kind == "kernel" else "a Kronecker curvature"
    note = sizes_note(found.kind, found.calibration, found.rank)
    return (
        "A score estimates the change in a test example's loss when one training example is left "
        f"out. The scores come from {source}, {note}."
    )


def _suprema(found: ClassSensitivity) -> str:
    largest, mean = f"{found.sup_beta:.3g}", f"{found.sup_mean_beta:.3g}"
    if found.suprema_are_underestimates:
        return (
            f"In the sample, the largest size of a score is {largest}. Over all the data, sup β is "
            "at least that, and may be far more. The sample's largest mean size for one training "
            f"example, which estimates sup E β, is {mean}."
        )
    return (
        f"The largest size of a score, sup β, is {largest}. The largest mean size for one training "
        f"example, sup E β, is {mean}."
    )


def calibration(subject: Subject) -> list[Block]:
    (labels, _), (_, predictions) = subject.train.require_classes(), subject.test.require_classes()
    found = feature_calibration(None, labels, predictions, seed=subject.settings.seed)
    subject.results["feature_calibration"] = found
    ticks = _ticks(subject, found.classes)

    def draw(ax: Any) -> None:
        replace(found, classes=ticks).plot(ax).margins(x=0.01, y=0.25)
        ax.legend(["training labels", "test predictions"], loc="upper left", ncols=2)

    size = max(6, _square(ticks)[0]), 3.2 + _tick_inches(ticks)
    return [
        drawn(draw, "Each class's share of the training labels and of the test predictions", size),
        f"The total variation is {found.tv:.3g}. Sampling alone gives {found.null_tv:.3g}, on "
        "average.",
    ]


def _sampling_notes(subject: Subject, **samples: MeasuredData) -> list[Block]:
    notes: list[Block] = []
    for name, sample in samples.items():
        whole: MeasuredData = getattr(subject, name)
        if sample is whole:
            continue
        had, kept = (len(side.require_classes()[0].unique()) for side in (whole, sample))
        lack = f" It has only {kept:,} of the {had:,} classes." if kept < had else ""
        notes.append(
            f"Pairs take a random sample of {len(sample.examples):,} of the "
            f"{len(whole.examples):,} examples of {name}, drawn with seed "
            f"{subject.settings.seed}.{lack} Raise max_examples to use more."
        )
    return notes


def _ticks(subject: Subject, classes: Any) -> tuple[str, ...]:
    ticks = [shortened(name, _LONGEST_TICK) for name in subject.names(classes)]
    counts = Counter(ticks)
    return tuple(
        t if counts[t] == 1 else f"{t} ({c})" for t, c in zip(ticks, map(int, classes), strict=True)
    )


def _tick_inches(ticks: tuple[str, ...]) -> float:
    return 0.07 * max(map(len, ticks))


def _square(ticks: tuple[str, ...]) -> tuple[float, float]:
    """A heat map's size in inches, large enough to name each of up to a hundred classes."""
    side = max(4.3, 0.15 * len(ticks)) if len(ticks) <= 100 else 9
    return side + 1.2 + _tick_inches(ticks), side + _tick_inches(ticks)
