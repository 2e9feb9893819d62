import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from gengap_fast import TopInfluences
from tests.ecosystems.test_completions import tokenizer

TOP = TopInfluences(torch.tensor([[2, 0], [1, 2]]), torch.tensor([[0.5, 0.25], [3.0, -1.0]]))


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def texts_of(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.texts]


def test_with_no_data_it_draws_the_scores():
    _, ax = plt.subplots()
    assert TOP.plot(ax) is ax
    assert [list(line.get_ydata()) for line in ax.lines] == TOP.scores.tolist()


@pytest.mark.parametrize("shape", [(1, 4, 5), (3, 4, 5), (4, 5), (4, 5, 3)])
def test_each_question_stands_beside_its_images(shape):
    train, test = torch.randn(3, *shape), torch.randn(2, *shape)
    ax = TOP.plot(train=(train, torch.tensor([7, 8, 9])), test=test)
    shown = [test[0], train[2], train[0], test[1], train[1], train[2]]
    for image, x in zip(ax.images, shown, strict=True):
        assert image.get_array().shape == (4, 5, 3)
        red = x[..., 0] if shape[-1] == 3 else x.view(-1, 4, 5)[0]
        assert np.allclose(
            image.get_array()[..., 0], (red - x.min()) / (x.max() - x.min()), atol=1e-6
        )
    assert texts_of(ax)[:2] == ["test 0", "2 (0.5)\nlabel 9"]


@pytest.mark.parametrize(
    "form", [list, tuple, np.array, lambda x: pd.Series(x, index=[9, 5, 1][: len(x)])]
)
def test_text_stays_text(form):
    train = [r"$\bad{$", "<b>a\x1bb</b>", "start " + "long " * 900 + "end"]
    texts = texts_of(TOP.plot(train=form(train), test=form(["one\ntwo", "50% $x$"])))
    assert {r"$\bad{$", r"<b>a\x1bb</b>", "one two", "50% $x$"} <= set(texts)
    assert texts[3].startswith("start") and texts[3].endswith("end") and len(texts[3]) < 300  # noqa: PT018


def test_token_ids_are_decoded_without_their_padding():
    ids = torch.tensor([[3, 4, 1], [6, 1, 1], [3, 5, 6]])
    data = {"attention_mask": (ids != 1).long(), "input_ids": ids}
    texts = texts_of(TOP.plot(train=data, test=data, tokenizer=tokenizer()))
    assert texts[1::2][:4] == ["▁Rome ▁is", "▁Rome ▁in ▁Italy", "▁Rome ▁is", "▁Italy"]


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"input_ids": [3, 5, 6], "labels": [-100, -100, 6]}, "▁Rome ▁in → ▁Italy"),
        ({"input_ids": [3, 5], "labels": [3, 5]}, "▁Rome ▁in"),
        ({"input_ids": [3, 5, 8], "labels": [6, 1]}, "▁Rome ▁in ? → ▁Italy </s>"),
        ({"id": "7", "number": 7, "text": "Rome"}, "Rome"),
        ({"prompt": "Rome is in", "completion": "Italy"}, "Rome is in → Italy"),
    ],
)
def test_a_row_shows_its_text_and_its_answer(row, shown):
    assert texts_of(TOP.plot(train=[row] * 3, test=[row] * 2, tokenizer=tokenizer()))[1] == shown


def test_many_questions_are_cut_with_a_word():
    many = TopInfluences(torch.zeros(50, 40, dtype=torch.int64), torch.ones(50, 40))
    ax = many.plot(train=torch.rand(1, 1, 3, 3), test=torch.rand(50, 1, 3, 3))
    assert "first 8 of 50" in ax.get_title()
    assert len(ax.images) == 8 * 11


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (["a"] * 3, None, "both train= and test="),
        (["a"] * 2, ["b"] * 2, "no example 2"),
        (torch.ones(2, 1, 3, 3), torch.ones(2, 1, 3, 3), "no example 2"),
        (torch.ones(3, 9), torch.ones(2, 9), r"shape \[9\]"),
        (torch.ones(3, 9).long(), torch.ones(2, 9).long(), "tokenizer="),
        (["a"] * 3, torch.ones(2, 1, 3, 3), "both hold"),
    ],
)
def test_what_cannot_be_shown(train, test, message):
    with pytest.raises(ValueError, match=message):
        TOP.plot(train=train, test=test)
