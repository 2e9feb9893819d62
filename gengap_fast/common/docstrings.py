"""Completes a docstring's Args with the keywords that several calls share."""

import inspect
import re
import textwrap
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gengap_fast.common.keywords import GENERAL

Public = TypeVar("Public", bound=Callable[..., Any])

_ARGS = re.compile(r"^Args:\n((?:    .*\n?)*)", re.MULTILINE)
_ENTRY = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.MULTILINE)
_AFTER_ARGS = re.compile(r"^(?=Returns:|Example:)|\Z", re.MULTILINE)
_WIDTH = 92


def documented(*families: Mapping[str, str]) -> Callable[[Public], Public]:
    """A decorator that fills in a docstring's Args section for every parameter.

    Each text comes from the docstring itself, or else from `families`, or else from `GENERAL`.
    """

    def complete(call: Public) -> Public:
        if call.__doc__ is None:  # under python -OO
            return call
        text = inspect.cleandoc(call.__doc__) + "\n"
        if found := _ARGS.search(text):
            own, before, after = found[1], text[: found.start()], text[found.end() :]
        else:
            own, (before, after) = "", _AFTER_ARGS.split(text, 1)
        known = ChainMap(dict(_ENTRY.findall(own)), *map(dict, families), GENERAL)
        names = (name for name in inspect.signature(call).parameters if name != "self")
        entries = "\n".join(_entry(name, known[name]) for name in names)
        call.__doc__ = f"{before.rstrip()}\n\nArgs:\n{entries}\n\n{after.lstrip()}".rstrip()
        return call

    return complete


def _entry(name: str, text: str) -> str:
    line = f"{name}: {' '.join(text.split())}"
    indents: dict[str, Any] = {"initial_indent": " " * 4, "subsequent_indent": " " * 8}
    return textwrap.fill(line, _WIDTH, break_on_hyphens=False, **indents)
