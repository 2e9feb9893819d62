"""pandas tables and columns: their numbers, and the names of their rows and columns."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gengap_fast.common.messages import Refusal


class Axes(NamedTuple):
    """The names that the pandas objects in one data set have."""

    rows: Any = None
    columns: Sequence[Sequence[str]] = ()  # of each table


def is_frame(value: Any) -> bool:
    return isinstance(value, _loaded("DataFrame"))


def is_series(value: Any) -> bool:
    return isinstance(value, _loaded("Series"))


def is_interval(value: Any) -> bool:
    """Whether `value` is one of the classes that `pandas.cut` makes."""
    return isinstance(value, _loaded("Interval"))


def by_position(column: Any) -> Any:
    """`column`, such that `[i]` gives its i-th row whatever its index."""
    return column.iloc if is_frame(column) or is_series(column) else column


def to_array(values: Any) -> NDArray[Any]:
    """As `np.asarray`, which would make objects of mixed and of nullable numbers."""
    if not (is_frame(values) or is_series(values)):
        return np.asarray(values)
    values = values.infer_objects()
    dtypes = list(map(_numpy_dtype, values.dtypes if is_frame(values) else [values.dtype]))
    if not dtypes or any(dtype.kind not in "biuf" for dtype in dtypes):
        return np.asarray(values)
    # Booleans beside other columns are features, as from get_dummies.
    has_dummies = len(dtypes) > 1 and any(dtype.kind == "b" for dtype in dtypes)
    common = np.result_type(*set(dtypes), *[np.float32] * has_dummies)
    if values.isna().to_numpy().any():
        return np.asarray(values.astype(common if common.kind == "f" else np.float64))
    return np.asarray(values.astype(common))


def axes_of(columns: Iterable[Any], name: str) -> Axes:
    """The names in a data set's `columns`. Raises if their rows come in different orders."""
    tables = [column for column in columns if is_frame(column) or is_series(column)]
    for table in tables[1:]:
        require_one_order({f"Two parts of {name}": tables[0].index, "": table.index})
    frames = [list(map(str, table.columns)) for table in tables if is_frame(table)]
    return Axes(tables[0].index if tables else None, frames)


def index_of(column: Any) -> Any:
    return column.index if is_frame(column) or is_series(column) else None


def require_one_order(indexes: Mapping[str, Any]) -> None:
    """Raises if pandas would pair the rows in another way than their positions do."""
    known = [(name, index) for name, index in indexes.items() if index is not None]
    for name, index in known[1:]:
        first, head = known[0]
        if not index.equals(head) and index.isin(head).all():
            raise Refusal(
                f"{' and '.join(filter(None, (first, name)))} have the same pandas index in "
                "different orders. To pair them by index, reindex one. To pair them by position, "
                "pass .to_numpy()."
            )


def require_same_columns(sides: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """Raises if the tables of two data sets share some names, and do not have all in one order."""
    (first, own), (second, other) = sides.items()
    for here, there in zip(own, other, strict=False):
        for place, (a, b) in enumerate(zip(here, there, strict=False)):
            if a != b and not set(here).isdisjoint(there):
                raise Refusal(
                    f"The columns of {first} and {second} differ: column {place} is {a!r} in one "
                    f"and {b!r} in the other. Give both the columns of training, in their order, "
                    "as with frame.reindex(columns=...). To go by position, pass .to_numpy()."
                )
            if a != b:
                break


def _numpy_dtype(dtype: Any) -> np.dtype[Any]:
    """What a nullable, Arrow, sparse or categorical column holds."""
    if hasattr(dtype, "categories"):
        return _numpy_dtype(dtype.categories.dtype)
    inner = getattr(dtype, "subtype", 0) if isinstance(dtype, _loaded("SparseDtype")) else dtype
    inner = getattr(inner, "numpy_dtype", inner)
    return inner if isinstance(inner, np.dtype) else np.dtype(object)


def _loaded(name: str) -> Any:
    return getattr(sys.modules.get("pandas"), name, ())
