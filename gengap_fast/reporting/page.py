"""The parts of a report, and their HTML."""

import base64
import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any, NamedTuple

import jinja2
import matplotlib.image
import matplotlib.style
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.results import displayable

_PIXELS_AN_INCH = 96


class Picture(NamedTuple):
    address: str  # a data URI
    width: int  # in pixels
    description: str


class Bar(NamedTuple):
    text: str
    share: float


class Table(NamedTuple):
    """A cell is text, a number, a `Bar` or a `Picture`. A folded table opens on a click."""

    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[Any]]
    is_folded: bool = False


class Card(NamedTuple):
    content: Picture | str | None
    lines: Sequence[str]


class Cards(NamedTuple):
    """Examples side by side, under titles. They wrap on a narrow screen."""

    groups: Mapping[str, Sequence[Card]]


# One piece of a section. A `str` is a paragraph.
Block = str | Picture | Table | Cards


class Section(NamedTuple):
    title: str
    reading: str  # how to read it
    blocks: Sequence[Block]
    reason: str | None = None  # why it is missing
    has_failed: bool = False


def drawn(draw: Callable[[Axes], object], description: str, size: tuple[float, float]) -> Picture:
    """Renders a plot as SVG, leaving text to the browser, which has fonts that Matplotlib lacks."""
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "gengap",
        "xtick.labelsize": 8,
        "ytick.labelsize": 8,
    }
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(size, layout="constrained")
        ax = figure.subplots()
        # Names are chosen before the layout, by the room that the axes start with.
        ax.set(position=(0, 0, 1, 1), in_layout=True)
        draw(ax)
        figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return Picture(_address("svg+xml", file), round(size[0] * _PIXELS_AN_INCH), description)


def thumbnail(pixels: NDArray[np.float64]) -> Picture:
    matplotlib.image.imsave(file := io.BytesIO(), pixels, format="png", origin="upper")
    return Picture(_address("png", file), 56, "the example")


def render(name: str, sections: Sequence[Section]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gengap_fast.reporting", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["a"] = lambda value, kind: type(value).__name__ == kind
    versions = f"gengap_fast {metadata.version('gengap_fast')} and torch {torch.__version__}"
    template = environment.get_template("report.html.jinja")
    return template.render(name=name, sections=sections, versions=versions)


def _as_text(value: Any) -> Any:
    if isinstance(value, Tensor):
        value = value.item()
    if isinstance(value, float):
        return f"{value:.4g}"
    return displayable(value) if type(value) is str else value


def _address(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
