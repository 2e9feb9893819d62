"""Writes the committed results into the docs: python -m benchmarks.pages

A table stands between `<!-- results: TITLE -->` and `<!-- end -->`. With no title, the line that
describes the machine stands there.
"""

import json
import re
from pathlib import Path

RESULTS = Path(__file__).parent / "results.json"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_PLACE = re.compile(r"(<!-- results(?:: ([^\n]+))? -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page):
    results = json.loads(RESULTS.read_bytes())

    def fill(match):
        text = _table(*results["shown"][match[2]]) if match[2] else f"{results['machine']}."
        return f"{match[1]}\n{text}\n\n{match[3]}"

    return _PLACE.sub(fill, page)


def _table(header, *rows):
    lines = header, ["---", *["--:"] * (len(header) - 1)], *rows
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
