"""What a report opens with: its results in plain sentences."""

import functools
from collections.abc import Iterable

import torch

from gengap_fast.common.messages import Refusal
from gengap_fast.reporting.attempts import Missing
from gengap_fast.reporting.intervals import gap_in_means, gap_in_shares
from gengap_fast.reporting.page import Block
from gengap_fast.reporting.subject import Subject

_MOST_CLASSES, _MOST_PAIRS, _MOST_LABELS = 3, 3, 10
# How many times the usual makes a class or a pair stand out.
_CLASS_STANDS_OUT, _PAIR_STANDS_OUT = 1.5, 2


def findings(subject: Subject) -> list[Block]:
    """The report's opening sentences.

    A finding that does not apply is left out, and its own section says why.
    """
    kinds = _gap, _classes_with_the_gap, _interfering_classes, _doubtful_labels
    found = (subject.attempt(functools.partial(kind, subject)) for kind in kinds)
    sentences: list[Block] = [text for text in found if text and not isinstance(text, Missing)]
    if not sentences:
        raise Refusal("There is no loss to draw findings from. The section Summary says why.")
    return sentences


def _gap(subject: Subject) -> str:
    sides = subject.train, subject.test
    if faults := [side.losses for side in sides if isinstance(side.losses, Refusal)]:
        return f"The gap cannot be measured. {faults[0]}" if len(faults) == 1 else ""
    if any(side.labels is None for side in sides):
        train, test = (side.require_losses() for side in sides)
        interval, unit, form = gap_in_means(train, test), "", ".3g"
        opening = f"The mean loss is {test.mean():.3g} on test and {train.mean():.3g} on train"
    else:
        train, test = (100 * side.errors() for side in sides)
        low, high = gap_in_shares(train / 100, test / 100)
        interval, unit, form = (100 * low, 100 * high), " points", ".1f"
        opening = (
            f"The model gets {test.mean():.1f}% of test wrong and {train.mean():.1f}% of train"
        )
    text = f"{opening}: a gap of {test.mean() - train.mean():{form}}{unit}"
    if interval is None:
        return f"{text}."
    text += f", with a 95% interval from {interval[0]:{form}} to {interval[1]:{form}}."
    return text + " That includes zero, so it may be chance." * (interval[0] <= 0 <= interval[1])


def _classes_with_the_gap(subject: Subject) -> str:
    """A sentence on the classes that carry the generalization gap.

    A class's part is its test errors beyond those that its training error would give.
    """
    labels = [side.require_classes()[0] for side in (subject.train, subject.test)]
    count = max(int(own.max()) for own in labels) + 1
    sizes = [own.bincount(minlength=count).double() for own in labels]
    train, test = (
        own.bincount(side.errors(), count)
        for own, side in zip(labels, (subject.train, subject.test), strict=True)
    )
    excess, what = (test - sizes[1] * train / sizes[0].clamp_min(1)), "gap"
    if excess.sum() <= 0:
        excess, what = test, "test errors"
    if not excess.any():
        return ""
    parts, shares = excess.clamp_min(0) / excess.clamp_min(0).sum(), sizes[1] / sizes[1].sum()
    stands_out = (parts >= _CLASS_STANDS_OUT * shares) & (excess >= 2) & (parts >= parts.max() / 3)
    best = parts.argsort(descending=True, stable=True)
    if not len(best := best[stands_out[best]][:_MOST_CLASSES]):
        return f"No class carries much more than its share of the {what}."
    counts = (f"{test[c]:,.0f} of {sizes[1][c]:,.0f}" for c in best)
    return (
        f"{'Classes' if len(best) > 1 else 'Class'} {_quoted(subject.names(best))} "
        f"{'carry' if len(best) > 1 else 'carries'} {parts[best].sum():.0%} of the {what}, with "
        f"{shares[best].sum():.0%} of the test examples. Of those, {_joined(counts)} are wrong."
    )


def _interfering_classes(subject: Subject) -> str:
    found, (labels, predictions) = subject.sensitivity(), subject.test.require_classes()
    rows, columns = (
        torch.as_tensor(side).cpu() for side in (found.train_classes, found.test_classes)
    )
    classes = rows[torch.isin(rows, columns)]
    if len(classes) < 3:
        return ""
    matrix = found.matrix.cpu()[torch.isin(rows, classes)][:, torch.isin(columns, classes)].double()
    first, second = torch.triu_indices(len(classes), len(classes), 1, device="cpu")
    strengths = matrix[first, second] + matrix[second, first]
    best = strengths.argsort(descending=True, stable=True)[:_MOST_PAIRS]
    least = max(_PAIR_STANDS_OUT * strengths.mean(), strengths.max() / 2)
    sentences = []
    for pair in best[strengths[best] > least]:
        a, b = classes[first[pair]], classes[second[pair]]
        confused = ((labels == a) & (predictions == b)) | ((labels == b) & (predictions == a))
        if not confused.any():
            continue
        sentences.append(
            f"Classes {_quoted(subject.names([a, b]))} interfere: each one's training examples "
            f"sway the other's test examples {strengths[pair] / strengths.mean():.1f} times as "
            f"much as in the mean pair, and {int(confused.sum())} of the "
            f"{int((labels != predictions).sum())} test errors take one for the other."
        )
    return " ".join(sentences) or "No two classes that are confused interfere much more than most."


def _doubtful_labels(subject: Subject) -> str:
    rows = subject.doubtful().rows
    if not len(rows):
        return "No training label stands out as wrong."
    shown = _joined(map(str, rows[:_MOST_LABELS].tolist()))
    if len(rows) == 1:
        return (
            f"Training example {shown} works against the others, so its label may be wrong, or it "
            "may be unusual."
        )
    return (
        f"{len(rows):,} training examples work against the others, so their labels may be wrong, "
        f"or they may be unusual. {'Most of all, check' if len(rows) > _MOST_LABELS else 'Check'} "
        f"examples {shown}."
    )


def _quoted(names: Iterable[str]) -> str:
    return _joined(f"“{name}”" for name in names)


def _joined(items: Iterable[str]) -> str:
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
