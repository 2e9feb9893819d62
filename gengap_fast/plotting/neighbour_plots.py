"""Draws questions beside the training examples that sway them most."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.results import displayable
from gengap_fast.common.tokenizers import require_decoder
from gengap_fast.data.reading import Data
from gengap_fast.plotting.axes import axes_or_new
from gengap_fast.plotting.previews import Preview, previews

_MOST_QUESTIONS, _MOST_PICTURES, _MOST_TEXTS = 8, 10, 5
_LINE_LENGTH, _MOST_LINES = 90, 3
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_neighbours(
    indices: Tensor,
    scores: Tensor,
    ax: Axes | None,
    train: Data | None,
    test: Data | None,
    tokenizer: Any,
) -> Axes:
    if not isinstance(ax, Axes | None):
        raise Refusal("The first argument of plot is the axes. Pass data as train= and test=.")
    if (train is None) != (test is None):
        raise Refusal("Pass both train= and test= to see the examples, or neither.")
    require_decoder(tokenizer)
    count = min(len(indices), _MOST_QUESTIONS)
    if train is None or test is None:
        ax = _plot_scores(scores[:count], ax)
    else:
        questions = list(previews(test, "test", list(range(count)), tokenizer).values())
        is_text = isinstance(questions[0].content, str)
        shown = indices[:count, : _MOST_TEXTS if is_text else _MOST_PICTURES]
        found = previews(train, "train", shown.flatten().tolist(), tokenizer)
        if any(isinstance(x.content, str) != is_text for x in (*questions, *found.values())):
            raise Refusal("train and test must both hold images, or both hold text.")
        rows = [
            [
                (f"test {z}", question),
                *((f"{i} ({s:.3g})", found[i]) for i, s in zip(*own, strict=False)),
            ]
            for z, (question, *own) in enumerate(
                zip(questions, shown.tolist(), scores.tolist(), strict=False)
            )
        ]
        ax = (_plot_texts if is_text else _plot_pictures)(rows, ax)
        ax.set_axis_off()
    part = f", for the first {count} of {len(indices)} questions" if count < len(indices) else ""
    ax.set_title(f"Top influences{part}" + ("" if train is None else "\ntraining example (score)"))
    return ax


def _plot_scores(scores: Tensor, ax: Axes | None) -> Axes:
    ax = axes_or_new(ax, 6, 4)
    for number, row in enumerate(scores.tolist()):
        ax.plot(range(1, len(row) + 1), row, marker=".", label=f"test {number}")
    ax.locator_params(axis="x", integer=True)
    ax.set(xlabel="rank of the training example", ylabel="score")
    ax.legend(fontsize=8)
    return ax


def _plot_pictures(rows: list[list[tuple[str, Preview]]], ax: Axes | None) -> Axes:
    width, pitch, gap = len(rows[0]), 1.4, 0.3
    ax = axes_or_new(ax, max(4.5, 1.05 * width + 0.5), 1.3 * len(rows) + 0.5)
    for down, row in enumerate(rows):
        for across, (caption, (pixels, label)) in enumerate(row):
            assert not isinstance(pixels, str)
            x, y = 1.1 * across + 0.5 + gap * (across > 0), pitch * down + 0.5
            tall, wide = (side / max(pixels.shape[:2]) / 2 for side in pixels.shape[:2])
            ax.imshow(pixels, origin="upper", extent=(x - wide, x + wide, y + tall, y - tall))
            caption += f"\nlabel {label}" if label else ""
            ax.text(x, y + 0.53, caption, ha="center", va="top", fontsize=7, **_PLAIN)
    ax.set(xlim=(0, 1.1 * width + gap), ylim=(pitch * len(rows), 0))
    return ax


def _plot_texts(rows: list[list[tuple[str, Preview]]], ax: Axes | None) -> Axes:
    entries = [
        (caption + (f" [{label}]" if label else ""), _lines(str(text)), place == 0)
        for row in rows
        for place, (caption, (text, label)) in enumerate(row)
    ]
    height = sum(len(lines) + 0.7 * is_question for _, lines, is_question in entries)
    ax, top = axes_or_new(ax, 9, 0.17 * height + 0.5), 0.0
    for caption, lines, is_question in entries:
        top += 0.7 * is_question
        style: dict[str, Any] = _PLAIN | {
            "va": "top",
            "fontsize": 8,
            "weight": "bold" if is_question else "normal",
        }
        ax.text(0 if is_question else 0.02, top, caption, **style)
        ax.text(0.19, top, "\n".join(lines), clip_on=True, **style)
        top += len(lines)
    ax.set(xlim=(0, 1), ylim=(height, 0))
    return ax


def _lines(text: str) -> list[str]:
    """Wraps a text into lines. A long one loses its middle, as an answer is at the end."""
    half = _LINE_LENGTH * _MOST_LINES // 2
    text = " ".join(text.split())
    text = text if len(text) <= 2 * half else f"{text[:half]} … {text[-half:]}"
    return textwrap.wrap(displayable(text), _LINE_LENGTH) or [""]
