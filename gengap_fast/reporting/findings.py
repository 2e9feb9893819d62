"""What a report opens with: its results in plain sentences."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.messages import Refusal, joined
from gengap_fast.reporting.attempts import Missing
from gengap_fast.reporting.intervals import gap_in_means, gap_in_shares
from gengap_fast.reporting.page import Block
from gengap_fast.reporting.subject import MeasuredData, Subject

_MOST_CLASSES, _MOST_PAIRS, _MOST_LABELS = 3, 3, 10
# How many times the usual makes a class or a pair stand out.
_CLASS_STANDS_OUT, _PAIR_STANDS_OUT = 1.5, 2


def findings(subject: Subject) -> list[Block]:
    """The report's opening sentences.

    A finding that does not apply is left out, and its own section says why.
    """
    if all(isinstance(side.losses, Refusal) for side in (subject.train, subject.test)):
        raise Refusal(f"There is no loss to draw findings from. {subject.train.losses}")
    kinds = [_gap, _leaks, _run, _classes_with_the_gap, _interfering_classes]
    kinds += [_doubtful_labels, _duplicates]
    found = (subject.attempt(functools.partial(kind, subject)) for kind in kinds)
    sentences: list[Block] = [text for text in found if text and not isinstance(text, Missing)]
    subject.results["findings"] = list(sentences)
    return sentences


def _gap(subject: Subject) -> str:
    return _gap_between(subject.train, subject.test)


def _gap_between(*sides: MeasuredData) -> str:
    if faults := [side.losses for side in sides if isinstance(side.losses, Refusal)]:
        return f"The gap cannot be measured. {faults[0]}"
    shown: Callable[[Any], str]
    if any(side.labels is None for side in sides):
        train, test = (side.require_losses() for side in sides)
        interval, unit, shown = gap_in_means(train, test), "", "{:.3g}".format
        opening = f"The mean loss is {test.mean():.3g} on test and {train.mean():.3g} on train"
    else:
        train, test = (side.errors() for side in sides)
        interval, unit, shown = gap_in_shares(train, test), " points", _percent
        opening = (
            f"The model gets {shown(test.mean())}% of test wrong and {shown(train.mean())}% of "
            "train"
        )
    text = f"{opening}: a gap of {shown(test.mean() - train.mean())}{unit}"
    if interval is None:
        return f"{text}."
    text += f", with a 95% interval from {shown(interval[0])} to {shown(interval[1])}."
    return text + " That includes zero, so it may be chance." * (interval[0] <= 0 <= interval[1])


def _classes_with_the_gap(subject: Subject) -> str:
    """A sentence on the classes that carry the gap, or the test errors if the gap may be chance.

    A class's part of the gap is its errors as a share of all of test, less the same on train, so
    the parts add up to the gap.
    """
    sides = subject.train, subject.test
    labels, errors = [side.require_classes()[0] for side in sides], [s.errors() for s in sides]
    count = max(int(own.max()) for own in labels) + 1
    train, test = (own.bincount(wrong, count) for own, wrong in zip(labels, errors, strict=True))
    excess, what = test, "test errors"
    if gap_in_shares(*errors)[0] > 0:
        excess, what = test - train * len(labels[1]) / len(labels[0]), "gap"
    sizes = labels[1].bincount(minlength=count)
    parts, shares = excess / excess.sum(), sizes.double() / sizes.sum()
    is_high = (parts > 0) & (parts >= _CLASS_STANDS_OUT * shares)
    if excess.any() and not is_high.any():
        return f"No class carries {_CLASS_STANDS_OUT} times its share of the {what}."
    stands_out = is_high & (excess >= 2) & (parts >= parts.max() / 3)
    best = parts.argsort(descending=True, stable=True)
    if not len(best := best[stands_out[best]][:_MOST_CLASSES]):
        return ""
    counts = (f"{test[c]:,.0f} of {sizes[c]:,}" for c in best)
    part = float(excess[best].sum() / excess.sum())
    return (
        f"{'Classes' if len(best) > 1 else 'Class'} {_quoted(subject.names(best))} "
        f"{'carry' if len(best) > 1 else 'carries'} {_percent(part, 0)}% of the {what}, with "
        f"{_percent(shares[best].sum(), 0)}% of the test examples. Of those, {joined(counts)} "
        "are wrong." + " The other classes together narrow the gap." * (round(part, 9) > 1)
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
    ratios, pairs = strengths / strengths.mean(), torch.stack([classes[first], classes[second]], 1)
    mistakes = torch.stack([labels, predictions], 1)[labels != predictions]
    confusions = Counter(map(tuple, mistakes.sort(1).values.tolist()))
    order = ratios.argsort(descending=True, stable=True)
    order = order[ratios[order] > _PAIR_STANDS_OUT]
    confused = [
        (pair, ratio)
        for pair, ratio in zip(map(tuple, pairs[order].tolist()), ratios[order], strict=True)
        if pair in confusions
    ]
    sentences = [
        f"Classes {_quoted(subject.names(pair))} interfere: averaged over both directions, "
        f"training examples of one sway test examples of the other {ratio:.1f} times as much as in "
        f"the mean pair. They are taken for each other in {confusions[pair]:,} of the "
        f"{len(mistakes):,} test errors."
        for pair, ratio in confused[:_MOST_PAIRS]
        if ratio > confused[0][1] / 2
    ]
    none = "No two classes that are confused interfere over twice as much as the mean pair."
    sample = " Interference is measured on a sample of the examples." * subject.is_sampled
    return (" ".join(sentences) or none) + sample


def _leaks(subject: Subject) -> str:
    found, count = subject.copies(), len(subject.test.examples)
    if not len(found.leaks):
        return ""
    text = (
        f"{len(found.leaks):,} of the {count:,} test examples have leaked: train holds a copy of "
        f"each, which for {found.exact_leaks.sum():,} is exact."
    )
    if (rest := subject.unleaked()) is None or not (gap := _gap_between(subject.train, rest)):
        return text
    return f"{text} Without them, {gap[0].lower()}{gap[1:]}"


def _duplicates(subject: Subject) -> str:
    found, labels = subject.copies(), subject.train.labels
    if not (count := len(pairs := found.duplicates)):
        return ""
    text = f"{count:,} of the training examples {'repeat' if count > 1 else 'repeats'} another"
    text += f", {found.exact_duplicates.sum():,} of them exactly."
    other = 0 if labels is None else int((labels[pairs[:, 0]] != labels[pairs[:, 1]]).sum())
    return text + f" In {other:,} of those pairs the labels differ." * bool(other)


def _run(subject: Subject) -> str:
    found = subject.run_findings()
    return "" if found.lowest_step is None else found.sentences[0]


def _doubtful_labels(subject: Subject) -> str:
    rows = subject.doubtful().rows
    if not len(rows):
        return "No training label stands out as wrong."
    shown = joined(map(str, rows[:_MOST_LABELS].tolist()))
    if len(rows) == 1:
        return f"The label of training example {shown} looks wrong, or the example is unusual."
    share = _percent(len(rows) / len(subject.train.examples))
    return (
        f"About {len(rows):,} training labels look wrong, which is {share}%. That is a rough "
        "count, which takes in some unusual examples and misses some mistakes. "
        f"{'Most of all, check' if len(rows) > _MOST_LABELS else 'Check'} examples {shown}."
    )


def _percent(share: float | Tensor, decimals: int = 1) -> str:
    """A share in percent, with more decimals where it would else be rounded to none or to all."""
    value = round(100 * float(share), 9) + 0.0
    while round(value, decimals) in {0, 100} - {value}:
        decimals += 1
    return f"{value:.{decimals}f}"


def _quoted(names: Iterable[str]) -> str:
    return joined(f"“{name}”" for name in names)
