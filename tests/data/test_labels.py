"""Every call that takes labels reads them alike."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import gengap_fast as gf

TEXT, DATA = ["café", "dog"] * 2, (torch.eye(4), torch.arange(4) % 2)
CALLS = {
    "agreement": lambda a, b: gf.agreement(a, a, b),
    "calibration": lambda a, b: gf.feature_calibration(None, a, b),
    "features": lambda a, b: gf.feature_calibration(a, a, a, label_features=b),
    "gap": lambda a, b: gf.distributional_gap((a, a), (a, b)),
    "groups": lambda a, b: gf.class_sensitivity(
        nn.Linear(4, 2, device="cpu").requires_grad_(), DATA, DATA, train_groups=a, test_groups=b
    ),
}
MASKED = np.ma.masked_equal([0, 1, 9, 9], 9)


@pytest.mark.parametrize("call", CALLS)
def test_two_spellings_that_never_meet_are_refused_with_both(call):
    for other in ("Café", " café", "café\xa0", unicodedata.normalize("NFD", "café")):
        with pytest.raises(ValueError, match="differ only") as raised:
            CALLS[call](TEXT, [other, "dog"] * 2)
        assert ascii(other) in str(raised.value)
        assert ascii("café") in str(raised.value)


def test_spellings_that_meet_are_two_classes():
    assert gf.agreement(["a", "A", "b"], ["a", "a", "b"], ["A", "A", "b"]).accuracy == 2 / 3


@pytest.mark.parametrize("call", CALLS)
def test_missing_labels_are_refused(call):
    for text in (
        ["café", "dog", "", "dog"],
        ["café", "dog", " ", "dog"],
        np.array(["café", "dog", np.nan, "dog"]),
        pd.Series(["café", "dog", None, "dog"]),
        np.ma.masked_equal(TEXT, "dog"),
    ):
        with pytest.raises(ValueError, match="missing"):
            CALLS[call](TEXT, text)
    for numbers in (MASKED, [MASKED[:2], MASKED[2:]]):
        with pytest.raises(ValueError, match="missing"):
            CALLS[call]([0, 1, 0, 1], numbers)


def test_masked_values_are_refused_wherever_they_come():
    plain = (np.zeros(4),)
    for call in (
        lambda: gf.corrupt_labels(MASKED, 1),
        lambda: gf.distributional_gap((MASKED,), plain, statistic=lambda v: v),
        lambda: gf.distributional_gap(plain, plain, statistic=lambda v: MASKED),
        lambda: gf.gradient_gram(nn.Linear(4, 10), (DATA[0], MASKED)),
    ):
        with pytest.raises(ValueError, match="masked"):
            call()
    assert gf.agreement(MASKED[:2], [0, 1], [0, 0]).accuracy == 0.5


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_list_of_batches_is_one_column(call, size):
    a, b = torch.tensor([0, 2, 1, 1]), torch.tensor([0, 1, 1, 2])
    results = []
    for sides in ((a, b), (list(a.split(size)), [part.numpy() for part in b.split(size)])):
        torch.manual_seed(0)
        results.append(CALLS[call](*sides).to_dict())
    assert results[0] == results[1]
    assert torch.equal(gf.corrupt_labels(list(a.split(size)), 1).flatten(), gf.corrupt_labels(a, 1))


def test_batches_of_text_and_of_plain_lists():
    assert (
        gf.agreement([("a", "b"), ("b",)], ["a", "b", "a"], [["a", "a"], ["b"]]).accuracy == 2 / 3
    )
    assert gf.agreement([[0, 2], [1, 1]], [0, 2, 1, 1], [0, 2, 1, 0]).accuracy == 3 / 4


def test_a_list_of_one_hot_rows_is_not_a_list_of_batches():
    rows = list(torch.eye(3).long())
    with pytest.raises(ValueError, match="argmax"):
        gf.agreement(rows, rows, rows)
