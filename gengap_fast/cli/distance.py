"""`gengap distance`: compares checkpoint files."""

import json
from collections.abc import Sequence
from typing import Any

from gengap_fast.common.results import plain_json, table
from gengap_fast.metrics.distance import (
    GEOMETRY_COLUMNS,
    geometry_rows,
    layer_geometry,
    pairwise_angle_distance,
)


def run_distance(files: Sequence[str], layers: Sequence[str] | None, as_json: bool) -> int:
    fields, rows = (_by_layer if len(files) == 2 else _matrix)(files, layers)
    print(json.dumps(plain_json({"files": files, **fields}), indent=2) if as_json else table(rows))
    return 0


def _by_layer(
    files: Sequence[str], layers: Sequence[str] | None
) -> tuple[dict[str, Any], list[list[str]]]:
    geometry = layer_geometry(files[0], files[1], layers=layers)
    by_name = {
        name: {column: getattr(geometry, column)[index].item() for column in GEOMETRY_COLUMNS}
        for index, name in enumerate(geometry.names)
    }
    total = geometry.distance.sum().item()
    last = ["total", f"{total:.6g}", *[""] * (len(GEOMETRY_COLUMNS) - 1)]
    fields = {"matrix": [[0.0, total], [total, 0.0]], "distance": total, "layers": by_name}
    return fields, [*geometry_rows(geometry), last]


def _matrix(
    files: Sequence[str], layers: Sequence[str] | None
) -> tuple[dict[str, Any], list[list[str]]]:
    matrix = pairwise_angle_distance(files, layers=layers).tolist()
    numbers = [str(number) for number in range(1, len(files) + 1)]
    rows = [
        [f"{number} {file}", *(f"{value:.6g}" for value in row)]
        for number, file, row in zip(numbers, files, matrix, strict=True)
    ]
    return {"matrix": matrix}, [["", *numbers], *rows]
