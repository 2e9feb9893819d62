"""SciPy's sparse matrices, which are made dense a row at a time."""

import sys
from typing import Any


def is_sparse(value: Any) -> bool:
    return (sparse := sys.modules.get("scipy.sparse")) is not None and sparse.issparse(value)


class DenseRows:
    """A sparse matrix as a column of dense rows."""

    def __init__(self, matrix: Any) -> None:
        self._matrix = matrix.tocsr()

    def __len__(self) -> int:
        return int(self._matrix.shape[0])

    def __getitem__(self, row: int) -> Any:
        return self._matrix[row : row + 1].toarray()[0]


def as_item(value: Any) -> Any:
    """One example's value. A row of a sparse matrix has two axes, where an array's has one."""
    return value.toarray()[0] if is_sparse(value) and value.shape[:-1] == (1,) else value
