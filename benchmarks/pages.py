"""Writes the committed results into the docs: python -m benchmarks.pages

A table stands between `<!-- results: FILE: TITLE -->` and `<!-- end -->`, where FILE is in
`benchmarks/results`. With no title, the line that describes the machine stands there.
"""

import json
import re
from pathlib import Path

RESULTS = Path(__file__).parent / "results"
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_PLACE = re.compile(r"(<!-- results: ([\w.]+)(?:: ([^\n]+))? -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page):
    def fill(match):
        results = json.loads((RESULTS / match[2]).read_bytes())
        text = _table(*results["shown"][match[3]]) if match[3] else f"{results['machine']}."
        return f"{match[1]}\n{text}\n\n{match[4]}"

    return _PLACE.sub(fill, page)


def _table(header, *rows):
    lines = header, ["---", *["--:"] * (len(header) - 1)], *rows
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text("utf-8")), "utf-8")
