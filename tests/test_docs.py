"""The examples in docstrings and pages run, and the API page lists what is public."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gengap_fast
from benchmarks import pages

ROOT = Path(__file__).parents[1]
FUNCTIONS = {
    name: getattr(module, name)
    for module in (gengap_fast, gengap_fast.bounds)
    for name in module.__all__
    if (name.islower() or name == "Monitor") and name not in ("active_backend", "bounds")
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_examples(name):
    function = FUNCTIONS[name]
    (test,) = doctest.DocTestFinder(recurse=False).find(
        function, globs=dict(vars(inspect.getmodule(function)))
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "page",
    [
        str(page.relative_to(ROOT))
        for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
        if "```python" in page.read_text("utf-8")
    ],
)
@pytest.mark.usefixtures("fresh_accelerate")
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    for block in blocks:
        exec(block, {"__name__": "page"})
    plt.close("all")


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
