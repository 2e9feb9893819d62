"""Label noise."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal, listed, require_integer, require_number
from gengap_fast.common.tensors import Numbers, from_array, require_unmasked
from gengap_fast.data.classes import IGNORED_LABEL
from gengap_fast.data.labels import Labels, is_one_hot, joined_batches

__all__ = ["corrupt_labels"]

Integers = NDArray[np.int64]


def corrupt_labels(
    labels: Labels,
    rate: float | Numbers,
    *,
    source: int | None = None,
    target: int | None = None,
    seed: int = 0,
    classes: int | None = None,
) -> Tensor:
    """Adds label noise, to see how a model or a measure reacts to it.

    Each label is drawn again with probability `rate`. The draw may give the same label, so with C
    classes a share of rate · (1 − 1/C) changes. A label of −100 stays.

    Args:
        labels: Integer labels of any shape.
        rate: A probability, or a confusion matrix whose row a holds the probabilities of what class
            a becomes.
        source: If given, only labels of this class are drawn again.
        target: If given, those that are drawn again become this class.
        seed: Sets the draw. With one seed, a higher rate keeps the changes of a lower one.
        classes: How many classes to draw from. By default the draw is over those present.

    Returns:
        A new tensor with the shape and dtype of `labels`.

    Example:
        >>> corrupt_labels([0, 1, 2, 1], 1.0, source=1, target=2)
        tensor([0, 2, 2, 2])
    """
    given = _whole_numbers(labels)
    values = given.cpu().long().flatten().numpy().copy()
    counted = values != IGNORED_LABEL
    # The labels go into the seed, or the noise would correlate with earlier draws from the same
    # seed.
    generator = np.random.default_rng([require_integer("seed", seed, 0), zlib.crc32(values.data)])
    # Drawn for every label, so that a higher rate keeps the changes of a lower one.
    chances, picks = generator.random((2, len(values)))
    rate = rate.tolist() if isinstance(rate, Tensor) else rate
    if np.ndim(rate):
        if (source, target, classes) != (None, None, None):
            raise Refusal("A confusion matrix says it all: leave out source, target and classes.")
        values[counted] = _confused(values[counted], _checked_matrix(rate), chances[counted])
    else:
        if require_number("rate", rate) > 1:
            raise Refusal(f"rate is a probability, from 0 to 1, not {rate!r}.")
        known = _classes(values[counted], classes)
        for name, value in (("source", source), ("target", target)):
            if value is not None and require_integer(name, value, IGNORED_LABEL + 1) not in known:
                raise Refusal(
                    f"{name} is {value}, and the classes are {listed(known.tolist(), 12)}. "
                    "For one that labels lacks, pass classes=."
                )
        chosen = counted & (chances < rate) & (True if source is None else values == int(source))
        drawn = known[(picks[chosen] * len(known)).astype(np.int64)]
        values[chosen] = drawn if target is None else int(target)
    wide = torch.from_numpy(values).view(given.shape)
    if not torch.equal((result := wide.to(given.dtype)).long(), wide):
        raise Refusal(f"The new labels do not fit {given.dtype}. Pass labels as int64.")
    return result.to(given.device)


def _whole_numbers(labels: Any) -> Tensor:
    require_unmasked(labels, "labels")
    parts = labels if isinstance(labels, list | tuple) else ()
    if any(isinstance(part, Tensor | np.ndarray) for part in parts):
        # If the rows all have one shape, the result keeps it.
        shapes, joined = {np.shape(part) for part in parts}, joined_batches(labels, "labels")
        labels = np.reshape(joined, (len(parts), *shapes.pop())) if len(shapes) == 1 else joined
    if not isinstance(labels, Tensor):
        array = np.asarray(labels)
        if array.dtype.kind not in "biuf":
            raise Refusal(
                "labels must be integers, with none missing. For text, corrupt the codes that "
                "numpy.unique(labels, return_inverse=True) gives."
            )
        labels = from_array(array)
    found: Tensor = labels.detach()
    if found.is_complex() or (found.is_floating_point() and not (found.frac() == 0).all()):
        raise Refusal("labels must be whole numbers, with none missing.")
    if is_one_hot(found):
        raise Refusal("labels is one-hot. Pass labels.argmax(1), or labels.flatten() if it is not.")
    return found


def _classes(values: Integers, count: int | None) -> Integers:
    if count is None:
        return np.unique(values)
    _require_below(values, require_integer("classes", count, 1), f"classes={count}")
    return np.arange(count)


def _require_below(values: Integers, count: int, what: str) -> None:
    if len(outside := values[(values < 0) | (values >= count)]):
        raise Refusal(f"With {what}, labels run from 0 to {count - 1}, and one is {outside[0]}.")


def _checked_matrix(rate: Any) -> NDArray[np.float64]:
    matrix = np.asarray(rate, dtype=np.float64)
    if matrix.shape != (len(matrix),) * 2:
        raise Refusal(f"rate must be a number or a square matrix, and has shape {matrix.shape}.")
    faulty = ~((matrix >= 0).all(1) & (np.abs(matrix.sum(1) - 1) <= 1e-5))
    if faulty.any():
        raise Refusal(
            f"Row {faulty.argmax()} of the confusion matrix must hold probabilities that add up "
            "to 1: those of what that class becomes."
        )
    return matrix


def _confused(values: Integers, matrix: NDArray[np.float64], chances: Any) -> Integers:
    _require_below(values, len(matrix), "this confusion matrix")
    limits, result = matrix.cumsum(1), values.copy()
    for label in np.unique(values):
        members = values == label
        result[members] = np.searchsorted(
            limits[label] / limits[label, -1], chances[members], "right"
        )
    return result
