"""What keeps the source easy to find one's way in."""

import ast
from collections import Counter
from pathlib import Path

MODULES = list((Path(__file__).parents[1] / "gengap_fast").rglob("*.py"))


def test_no_folder_has_more_than_20_modules():
    assert max(Counter(path.parent for path in MODULES).values()) <= 20


def test_no_two_classes_share_a_name_but_for_the_callbacks():
    nodes = (node for path in MODULES for node in ast.walk(ast.parse(path.read_bytes())))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in counts.items() if count > 1] == ["MonitorCallback"]
