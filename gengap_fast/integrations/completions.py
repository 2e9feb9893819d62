"""Turns prompts and answers into examples whose loss is on the answer alone."""

from __future__ import annotations

import os
from collections.abc import Iterable

from gengap_fast.common.messages import Refusal
from gengap_fast.common.tokenizers import Tokenizer
from gengap_fast.data.classes import IGNORED_LABEL
from gengap_fast.ecosystems.transformers import chat_test

__all__ = ["completions"]


def completions(
    tokenizer: Tokenizer, prompts: Iterable[str], answers: Iterable[str]
) -> list[dict[str, list[int]]]:
    """Makes examples for a causal language model in which only the answer counts in the loss.

    Each prompt is joined to its answer, and the prompt's labels are −100. To train on the list,
    give `Trainer` a `DataCollatorForSeq2Seq`: the collator for language modelling would replace the
    labels.

    Args:
        tokenizer: The model's tokenizer.
        prompts: The texts that are given. One from `apply_chat_template(..., tokenize=False)`, or
            that begins with the start token, gets no further special tokens.
        answers: The text that follows each. The two are joined as they stand, so an answer usually
            starts with a space. A token that spans both belongs to the answer.

    Returns:
        For each pair, a dict with the lists `input_ids`, `attention_mask` and `labels`.

    Example:
        >>> def letters(text):
        ...     return {"input_ids": list(text.encode())}
        >>> completions(letters, ["ab"], ["c"])[0]["labels"]
        [-100, -100, 99]
    """
    prompts, answers = _texts("prompts", prompts), _texts("answers", answers)
    if len(prompts) != len(answers):
        raise Refusal(f"There are {len(prompts)} prompts and {len(answers)} answers.")
    examples, is_chat = [], chat_test(tokenizer)
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        options = {"add_special_tokens": False} if is_chat(prompt) else {}
        texts = prompt, prompt + answer
        alone, ids = (list(tokenizer(text, **options)["input_ids"]) for text in texts)
        if ids == alone:
            raise Refusal(f"Answer {number} is {answer!r}, which adds no token to its prompt.")
        if len(ids) < 2:
            raise Refusal(f"Example {number} is one token, so there is nothing to predict from.")
        start = len(os.path.commonprefix([alone, ids]))  # noqa: RUF071
        labels = [IGNORED_LABEL] * start + ids[start:]
        examples.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return examples


def _texts(name: str, values: Iterable[str]) -> list[str]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise Refusal(f"{name} is one {type(values).__name__}. Pass a list of texts.")
    texts = list(values)
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise Refusal(f"Item {number} of {name} is a {type(text).__name__}, not text.")
    return texts
