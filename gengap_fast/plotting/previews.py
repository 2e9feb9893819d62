"""Examples as a person can look at them: a picture or a text."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tensors import from_array
from gengap_fast.data.batches import Batch
from gengap_fast.data.classes import IGNORED_LABEL, is_labels
from gengap_fast.data.reading import Data, read_examples
from gengap_fast.data.trees import leaves
from gengap_fast.ecosystems.pandas import by_position, is_series

_LARGEST_SIDE = 128
_CONTENTS = ("input_ids", "pixel_values")
_ARROW = " → "


class UnshowableError(Refusal):
    """An input is neither an image nor text."""


class Preview(NamedTuple):
    content: NDArray[np.float64] | str  # pixels in [0, 1], as [height, width, 3]
    label: str | None = None


def previews(data: Data, name: str, rows: list[int], tokenizer: Any) -> dict[int, Preview]:
    """Previews of the examples numbered `rows`. No others are read."""
    wanted = np.unique(rows)
    if _holds_text(data):
        column: Any = data
        if wanted[-1] >= len(column):
            raise Refusal(f"{name} has {len(column)} examples, and no example {wanted[-1]}.")
        texts = by_position(column)
        return {row: Preview(str(texts[row])) for row in wanted.tolist()}
    examples = read_examples(data, name)
    try:
        found = [preview_of(batch, tokenizer) for batch in examples.part(wanted).batches(1)]
    finally:
        examples.close()
    return dict(zip(wanted.tolist(), found, strict=True))


def _pixels_of(image: Tensor) -> NDArray[np.float64] | None:
    """RGB pixels stretched to [0, 1], as inputs are usually normalized. None if not an image."""
    image = image[None] if image.ndim == 2 and min(image.shape) > 1 else image
    if image.ndim == 3 and len(image) not in (1, 3):
        image = image.movedim(2, 0)
    if image.ndim != 3 or len(image) not in (1, 3):
        return None
    step = -(-max(image.shape[1:]) // _LARGEST_SIDE)
    pixels = image.detach()[:, ::step, ::step].cpu().double().expand(3, -1, -1).permute(1, 2, 0)
    pixels = ((pixels - pixels.min()) / (pixels.max() - pixels.min())).nan_to_num()
    return pixels.contiguous().numpy()


def _holds_text(data: Any) -> bool:
    is_column = isinstance(data, Sequence | np.ndarray) or is_series(data)
    return is_column and not isinstance(data, str) and isinstance(next(iter(data), None), str)


def preview_of(example: Batch, tokenizer: Any) -> Preview:
    inputs, targets = example.inputs, example.targets
    named = inputs if isinstance(inputs, dict) else {}
    first = next((named[k] for k in _CONTENTS if k in named), None)
    first = (next(iter(leaves(inputs))) if first is None else first)[0]
    is_label = isinstance(targets, Tensor) and targets.numel() == 1
    label = f"{targets.item():g}" if is_label else None
    texts = {
        k: x[0] for k, x in named.items() if isinstance(x, np.ndarray) and isinstance(x[0], str)
    }
    if isinstance(first, str) or (texts and named.keys().isdisjoint(_CONTENTS)):
        return Preview(texts.get("text") or _ARROW.join(texts.values()) or first, label)
    if isinstance(first, np.ndarray) or hasattr(first, "__array_interface__"):
        first = from_array(np.array(first))
    if isinstance(first, Tensor) and first.ndim == 1 and not first.is_floating_point():
        if tokenizer is None:
            raise UnshowableError(
                f"{example.source} holds token ids. Pass tokenizer=, or lists of text as train "
                "and test."
            )
        mask = named.get("attention_mask")
        ids = first[mask[0] != 0] if mask is not None and mask[0].shape == first.shape else first
        labels = targets[0].flatten().tolist() if is_labels(targets) and not is_label else []
        parts = _prompt_and_answer(ids.tolist(), labels, len(first))
        return Preview(_ARROW.join(map(tokenizer.decode, parts)), label)
    if isinstance(first, Tensor) and (pixels := _pixels_of(first)) is not None:
        return Preview(pixels, label)
    found = f"has the shape {list(first.shape)}" if isinstance(first, Tensor) else "is no tensor"
    raise UnshowableError(
        f"The input of {example.name(0)} {found}, and cannot be shown. Pass images of the shape "
        "[channels, height, width] or lists of text, or no data to draw only the scores."
    )


def _prompt_and_answer(ids: list[int], labels: list[int], padded: int) -> list[list[int]]:
    """Token ids as [prompt, answer], or as [ids] if the labels mark no separate answer."""
    answer = [label for label in labels if label != IGNORED_LABEL]
    if answer and len(labels) != padded:
        return [ids, answer]
    is_end = 0 < len(answer) < len(ids) and ids[-len(answer) :] == answer
    return [ids[: -len(answer)], answer] if is_end else [ids]
