"""The examples in docstrings and pages run, and the API page lists what is public."""

import dataclasses
import doctest
import inspect
import re
import typing
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch

import gengap_fast
from benchmarks import pages
from gengap_fast.index.questions import Fidelity
from gengap_fast.integrations import lightning, transformers
from gengap_fast.retraining.results import Lds

ROOT = Path(__file__).parents[1]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (gengap_fast, gengap_fast.bounds, lightning, transformers)
    for name in module.__all__
    if name != "bounds"
} | {"Fidelity": Fidelity, "Lds": Lds}
FUNCTIONS = {name: one for name, one in PUBLIC.items() if inspect.isfunction(one)}
RESULTS = {
    name: one
    for name, one in PUBLIC.items()
    if dataclasses.is_dataclass(one) or hasattr(one, "_fields")
}
MADE_BY_USERS = {name: one for name, one in PUBLIC.items() if "Monitor" in name}
METHODS = {
    f"{name}.{own}": method
    for name, one in PUBLIC.items()
    if inspect.isclass(one)
    for own, method in vars(one).items()
    if inspect.isfunction(method) and own[0] != "_" and not hasattr(method, "__override__")
}
CALLS = FUNCTIONS | MADE_BY_USERS | METHODS
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def described(thing, section):
    found = re.search(rf"^{section}:\n((?:    .*\n?)*)", inspect.getdoc(thing), re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", found[1], re.MULTILINE) if found else []


@pytest.mark.parametrize("name", CALLS)
def test_help_describes_every_parameter(name):
    parameters = [own for own in inspect.signature(CALLS[name]).parameters if own != "self"]
    assert described(CALLS[name], "Args") == parameters


@pytest.mark.parametrize("name", RESULTS)
def test_help_describes_every_field(name):
    fields = [own for own in RESULTS[name].__annotations__ if own[0] != "_"]
    assert described(RESULTS[name], "Attributes") == fields


def test_no_argument_is_typed_as_anything():
    for name, call in (FUNCTIONS | METHODS).items():
        for parameter, hint in typing.get_type_hints(call, localns={"Axes": plt.Axes}).items():
            choices = typing.get_args(hint) if "Union" in type(hint).__name__ else [hint]
            assert typing.Any not in choices, (name, parameter)


@pytest.mark.parametrize("name", [*FUNCTIONS, "gengap_fast.Monitor"])
def test_docstring_examples(name):
    """With only what the reference says that they import."""
    known = {own.rpartition(".")[2]: one for own, one in PUBLIC.items()}
    known |= {"torch": torch, "nn": torch.nn}
    (test,) = doctest.DocTestFinder(recurse=False).find(PUBLIC[name], globs=known)
    failed, _ = doctest.DocTestRunner().run(test)
    assert not failed
    assert test.examples[-1].want
    assert "Returns:" in test.docstring or name.endswith(("use_backend", "Monitor"))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(
            str(page.relative_to(ROOT)),
            marks=[pytest.mark.slow] * (page.parent.name == "guides")
            + [pytest.mark.pretrained] * ("from_pretrained(" in text),
        )
        for page in PAGES
        if "```python" in (text := page.read_text("utf-8"))
    ],
)
@pytest.mark.usefixtures("fresh_accelerate")
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    """A page's blocks run in turn, as one program. It must save the pictures of a guide."""
    monkeypatch.chdir(tmp_path)
    text, names = (ROOT / page).read_text("utf-8"), {"__name__": "page"}
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, names)
    plt.close("all")
    if "guides" in page:
        shown = re.findall(r"\]\(\.\./pictures/(.*?)\)", text)
        assert shown
        assert all(plt.imread(name).std() > 0.02 for name in shown)


def test_the_api_page_lists_the_public_names():
    table = (ROOT / "docs/api.md").read_text("utf-8").partition("| Name |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(gengap_fast.__all__)


def test_the_bounds_page_names_all_of_its_module():
    page = (ROOT / "docs/bounds.md").read_text("utf-8")
    assert [name for name in gengap_fast.bounds.__all__ if f"`{name}" not in page] == []


def test_the_tables_of_speeds_are_those_of_the_committed_results():
    page = pages.PAGE.read_text("utf-8")
    assert "<!-- results:" in page
    assert pages.filled(page) == page
