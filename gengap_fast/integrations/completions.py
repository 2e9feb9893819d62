"""Turns prompts and answers into examples whose loss is on the answer alone."""

import os
from collections.abc import Iterable
from typing import Any

from gengap_fast.data.classes import IGNORED_LABEL


def completions(
    tokenizer: Any, prompts: Iterable[str], answers: Iterable[str]
) -> list[dict[str, list[int]]]:
    """Each prompt with its answer as one example, in which the prompt's labels are -100.

    They are for a causal language model. The two are joined as they stand, so an answer usually
    starts with a space, and a token that spans both belongs to the answer. `Trainer` needs
    `DataCollatorForSeq2Seq` for the list: that for language modelling replaces the labels.
    """
    prompts, answers = _texts("prompts", prompts), _texts("answers", answers)
    if len(prompts) != len(answers):
        raise ValueError(f"There are {len(prompts)} prompts and {len(answers)} answers.")
    examples = []
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        alone, ids = (list(tokenizer(text)["input_ids"]) for text in (prompt, prompt + answer))
        if ids == alone:
            raise ValueError(f"Answer {number} is {answer!r}, which adds no token to its prompt.")
        if len(ids) < 2:
            raise ValueError(f"Example {number} is one token, so there is nothing to predict from.")
        start = len(os.path.commonprefix([alone, ids]))  # noqa: RUF071
        labels = [IGNORED_LABEL] * start + ids[start:]
        examples.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return examples


def _texts(name: str, values: Iterable[str]) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} is one {type(values).__name__}. Pass a list of texts.")
    texts = list(values)
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(f"Item {number} of {name} is a {type(text).__name__}, not text.")
    return texts
