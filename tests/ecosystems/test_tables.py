"""pandas, SciPy and subclasses of Tensor."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch.utils.data import DataLoader, default_collate

from gengap_fast import build_index, class_stiffness, gradient_gram
from tests import zoo
from tests.oracles import assert_close, loop_gram

Y = torch.arange(6) % 3


def table():
    frame = pd.DataFrame({"a": np.linspace(0, 1, 6), "b": range(6), "c": [3, 1] * 3})
    frame = pd.get_dummies(frame.assign(port=list("xyzzyx")))
    return frame.set_axis([9, 4, 7, 1, 0, 3]), torch.tensor(frame.to_numpy(float))


@pytest.mark.parametrize(
    "change",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype({"c": "category", "b": "Sparse[int]"}),
        lambda frame: frame.astype(object),
        lambda frame: frame.values,
    ],
)
@pytest.mark.parametrize(
    "collate",
    [
        None,
        lambda items: (
            torch.tensor(np.array([x for x, _ in items], float)),
            torch.tensor([y for _, y in items]),
        ),
    ],
)
def test_mixed_columns_are_numbers(change, collate):
    model, (frame, x) = zoo.mlp().double(), table()
    labels = pd.Series(Y.numpy(), frame.index, "Int64")
    found = gradient_gram(model, (change(frame), labels), collate_fn=collate)
    assert_close(found, loop_gram(model, x, Y), 1e-12)


def test_rows_of_a_table_and_dummies_alone():
    model, (frame, x) = zoo.mlp().double(), table()
    rows = [(frame.convert_dtypes().iloc[k], int(Y[k])) for k in range(6)]
    assert_close(gradient_gram(model, rows), loop_gram(model, x, Y), 1e-12)
    dummies = pd.get_dummies(pd.Series(list("abcdef")))
    assert_close(
        gradient_gram(model, (dummies, Y)), loop_gram(model, torch.eye(6).double(), Y), 1e-12
    )


def test_a_missing_number_is_nan():
    frame = table()[0].convert_dtypes()
    frame.iloc[2, 1] = pd.NA
    with pytest.raises(ValueError, match="not finite for example 2"):
        gradient_gram(zoo.mlp(), (frame, Y))


def test_rows_in_two_orders_are_refused():
    model, (frame, x) = zoo.mlp().double(), table()
    labels = pd.Series(Y.numpy(), frame.index).sort_index()
    for data in ((frame, labels), {"input": frame, "labels": labels}, iter([[frame, labels]])):
        with pytest.raises(ValueError, match="same pandas index in different orders"):
            gradient_gram(model, data)
    with pytest.raises(ValueError, match="data and groups have the same pandas index"):
        class_stiffness(model, (frame, Y), groups=labels)
    found = gradient_gram(model, (frame, labels.reindex(frame.index)))
    assert_close(found, loop_gram(model, x, Y), 1e-12)


def test_columns_in_two_orders_are_refused():
    model, (frame, x) = zoo.mlp().double(), table()
    turned = frame[frame.columns[::-1]]
    with pytest.raises(ValueError, match="column 0 is 'a' in one and 'port_z' in the other"):
        gradient_gram(model, (frame, Y), (turned, Y))
    for other in (turned[frame.columns], pd.DataFrame(x.numpy())):
        assert_close(gradient_gram(model, (frame, Y), (other, Y)), loop_gram(model, x, Y), 1e-12)


@pytest.mark.parametrize("dtype", ["category", "string", object])
def test_names_of_classes_are_refused(dtype):
    with pytest.raises(ValueError, match=r"are text, such as 'ash'.*its number"):
        gradient_gram(
            zoo.mlp(), (table()[0], pd.Series(["ash", "elm"] * 3, table()[0].index, dtype))
        )


@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.coo_matrix, sparse.csc_array])
def test_sparse_matrices(kind):
    model, x = zoo.mlp().double(), table()[1]
    matrix = kind(x.numpy())
    by_row = sparse.csr_matrix(matrix)
    for data in (
        (matrix, Y),
        {"input": matrix, "labels": Y.tolist()},
        [(by_row[k], int(Y[k])) for k in range(6)],
        [(by_row[:5], Y[:5]), (by_row[5:], Y[5:])],
    ):
        assert_close(gradient_gram(model, data), loop_gram(model, x, Y), 1e-12)


class Meddling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        assert func is not torch.nn.functional.linear
        return super().__torch_function__(func, types, args, kwargs)


def test_subclasses_of_tensor_become_plain():
    model, x = zoo.mlp().double(), table()[1]
    own = x.as_subclass(Meddling), Y.as_subclass(Meddling)
    rows = list(zip(*own, strict=True))
    for data in (own, rows, DataLoader(rows, 4, collate_fn=lambda b: default_collate(b))):
        found = gradient_gram(model, data)
        assert type(found) is torch.Tensor
        assert_close(found, loop_gram(model, x, Y), 1e-12)


def test_what_is_stored_knows_its_columns(tmp_path):
    model, frame = zoo.mlp().double(), table()[0]
    index = build_index(model, (frame, Y), tmp_path)
    assert index.scores((frame, Y)).shape == (6, 6)
    for other in (frame[frame.columns[::-1]], frame.rename(columns={"port_z": "port_w"})):
        with pytest.raises(ValueError, match="columns of the stored fit and test differ"):
            index.scores((other, Y))


def test_counts_are_told_to_become_floats():
    with pytest.raises(ValueError, match=r"astype\(float\)"):
        gradient_gram(zoo.mlp(), (sparse.eye(6, dtype=int), Y))
