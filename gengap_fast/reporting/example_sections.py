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
    rows, cosines = subject.doubtful()
    if not len(rows):
        return ["No example stands out.", *_label_notes(subject)]
    caption = "Examples that work against the others"
    caption += f", the first {_LISTED_LABELS} of {len(rows):,}" * (len(rows) > _LISTED_LABELS)
    table = _table(subject, caption, rows[:_LISTED_LABELS], {"mean cosine": cosines})
    return [table, *_label_notes(subject)]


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


def _table(subject: Subject, caption: str, rows: Tensor, columns: Mapping[str, Tensor]) -> Table:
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
