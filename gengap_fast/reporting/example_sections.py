"""The sections of a report that list single examples."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gengap_fast.common.messages import listed
from gengap_fast.metrics.influence import influence_scores, mean_influence, self_influence
from gengap_fast.plotting.axes import shortened
from gengap_fast.plotting.previews import UnshowableError, preview_of
from gengap_fast.reporting.page import Block, Card, Cards, Picture, Table, thumbnail
from gengap_fast.reporting.subject import MeasuredData, Subject

_LISTED, _LISTED_LABELS, _ERRORS, _NEIGHBOURS = 8, 20, 6, 3
_LONGEST_TEXT = 240


def doubtful_labels(subject: Subject) -> list[Block]:
    (rows, _, votes, rivals), history = subject.doubtful(), subject.history()
    if not len(rows):
        return ["No example stands out."]
    caption, shown = _first("Labels that look wrong", rows), rows[:_LISTED_LABELS]
    columns: dict[str, Any] = {
        "neighbours suggest": dict(zip(shown.tolist(), subject.names(rivals[shown]), strict=True)),
        "share that agree": votes,
    }
    if history is None:
        note = "With the monitor of a tracked run, the order would use each example's losses too."
        return [_table(subject, caption, shown, columns), note]
    return [_table(subject, caption, shown, columns | {"mean loss in training": history.mean_loss})]


def copies(subject: Subject) -> list[Block]:
    found, train = subject.copies(), subject.train
    blocks: list[Block] = []
    for caption, side, pairs, are_exact in (
        ("Test examples that are also in train", subject.test, found.leaks, found.exact_leaks),
        ("Training examples that repeat another", train, found.duplicates, found.exact_duplicates),
    ):
        rows = []
        for (source, row), is_exact in zip(
            pairs[:_LISTED_LABELS].tolist(), are_exact, strict=False
        ):
            cells: dict[str, Any] = {}
            for name, own, number in ("copy", side, row), ("train", train, source):
                cells[name if name == "train" else f"{name} in {own.examples.source}"] = number
                cells[f"{name}'s input"] = _content(subject, own, number)
                cells[f"{name}'s label"] = _classes(subject, own, number).get("label")
            rows.append(cells | {"match": "exact" if is_exact else "near"})
        header = [name for name in (rows or [{}])[0] if any(r[name] is not None for r in rows)]
        table = Table(_first(caption, pairs), header, [[r[name] for name in header] for r in rows])
        blocks.append(table if rows else f"{caption}: none were found.")
    exact_only = "These inputs are neither numbers nor tokens, so only exact copies are found."
    return blocks if found.finds_near else [*blocks, exact_only]


def _first(caption: str, rows: Tensor) -> str:
    return caption + f", the first {_LISTED_LABELS} of {len(rows):,}" * (len(rows) > _LISTED_LABELS)


def _label_notes(subject: Subject) -> list[Block]:
    if subject.train.as_cross_entropy is None:
        return []
    return [
        "These cosines are those of plain cross-entropy, whose gradient always pulls an example "
        "towards its label. That of the model's loss may not."
    ]


def worst_errors(subject: Subject) -> list[Block]:
    train, test = subject.train, subject.test
    worst = test.require_losses().argsort(descending=True, stable=True)
    worst = (worst if test.labels is None else worst[test.errors()[worst] > 0])[:_ERRORS]
    subject.results["worst_errors"] = worst
    if not len(worst):
        return ["The model gets every test example right."]
    options = subject.cosine_options()
    cosines = influence_scores(
        subject.model, train.examples, test.examples.select(worst), normalize=True, **options
    )
    blocks: list[Block] = []
    for position, own in zip(worst.tolist(), cosines.cpu().T, strict=True):
        loss = f"loss {test.require_losses()[position]:.3g}"
        groups = {"The error": [_card(subject, test, position, loss)]}
        for title, sign in ("Nearest that work against it", -1), ("Nearest that support it", 1):
            rows = _largest(sign * own, _NEIGHBOURS).tolist()
            groups[title] = [_card(subject, train, row, f"cosine {own[row]:.2f}") for row in rows]
        blocks.append(Cards({title: cards for title, cards in groups.items() if cards}))
    if subject.settings.show_inputs and _content(subject, test, int(worst[0])) is None:
        blocks.append("The inputs are neither images nor text. For token ids, pass tokenizer=.")
    return [*blocks, *_label_notes(subject)]


def influential_examples(subject: Subject) -> list[Block]:
    train, options = subject.train, subject.influence_options()
    subject.test.require_losses()
    means = mean_influence(subject.model, train.examples, subject.test.examples, **options).cpu()
    selves = self_influence(subject.model, train.examples, **options).cpu()
    subject.results |= {"mean_influence": means, "self_influence": selves}
    orders = {"Most helpful": means, "Most harmful": -means, "Highest self-influence": selves}
    blocks: list[Block] = []
    for caption, values in orders.items():
        if len(rows := _largest(values, _LISTED)):
            blocks.append(
                _table(subject, caption, rows, {"mean score": means, "self-influence": selves})
            )
        else:
            blocks.append(f"{caption}: no example has such a score.")
    note, damping, curvature = subject.caveat(), subject.settings.damping, subject.curvature()
    if curvature.kind != "identity":
        default = "a tenth of each block's mean eigenvalue"
        note += f" The damping is {default if damping is None else damping}."
    blocks.append(
        note + " The Fisher matrix is the empirical one." * (curvature.fisher == "empirical")
    )
    if diagonal := curvature.diagonal:
        blocks.append(f"The curvature is diagonal for {listed(diagonal, 3)}.")
    return blocks


def _largest(values: Tensor, most: int) -> Tensor:
    """The positions of at most `most` positive values, largest first."""
    best = values.argsort(descending=True, stable=True)[:most]
    return best[values[best] > 0]


def _table(subject: Subject, caption: str, rows: Tensor, columns: Mapping[str, Any]) -> Table:
    train, found = subject.train, []
    for row in rows.tolist():
        cells: dict[str, Any] = {"example": row}
        if (content := _content(subject, train, row)) is not None:
            cells["input"] = content
        cells |= _classes(subject, train, row)
        values = {**columns, "loss": train.require_losses()}
        found.append(cells | {name: own[row] for name, own in values.items()})
    header = list(dict.fromkeys(name for cells in found for name in cells))
    return Table(caption, header, [list(map(cells.get, header)) for cells in found])


def _card(subject: Subject, side: MeasuredData, row: int, score: str) -> Card:
    classes = _classes(subject, side, row)
    if len(set(classes.values())) == 1:
        del classes["predicted"]
    lines = [f"{side.examples.source} {row}", *map(" ".join, classes.items()), score]
    return Card(_content(subject, side, row), lines)


def _classes(subject: Subject, side: MeasuredData, row: int) -> dict[str, str]:
    if side.labels is None or side.predictions is None:
        return {}
    names = subject.names(torch.stack([side.labels[row], side.predictions[row]]))
    return dict(zip(("label", "predicted"), names, strict=True))


def _content(subject: Subject, side: MeasuredData, row: int) -> Picture | str | None:
    """An example's input as a thumbnail or text. None unless the user set `show_inputs`."""
    if not subject.settings.show_inputs:
        return None
    try:
        content, _ = preview_of(side.examples.batch([row]), subject.settings.tokenizer)
    except UnshowableError:
        return None
    if isinstance(content, str):
        return shortened(" ".join(content.split()), _LONGEST_TEXT)
    return thumbnail(content)
