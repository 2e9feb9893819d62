"""The examples in docstrings and pages run, and the API page lists what is public."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gengap_fast

ROOT = Path(__file__).parents[1]
FUNCTIONS = [name for name in gengap_fast.__all__ if name.islower() and name != "active_backend"]
FUNCTIONS.append("Monitor")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_docstring_examples(name):
    function = getattr(gengap_fast, name)
    (test,) = doctest.DocTestFinder(recurse=False).find(
        function, globs=dict(vars(inspect.getmodule(function)))
    )
    failed, attempted = doctest.DocTestRunner().run(test)
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in ("api", "checkpoints", "gram", "influence", "models", "training")
        ),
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
