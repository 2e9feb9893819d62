import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from gengap_fast.integrations.transformers import completions

WORDS = ["<s>", "</s>", "▁", "▁Rome", "▁is", "▁in", "▁Italy", "Italy", "?"]


def tokenizer(template="$A"):
    inner = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize(("prompt", "answer"), [("Rome is", " in Italy"), ("Rome is ", "in Italy")])
@pytest.mark.parametrize(
    ("template", "ids", "masked"),
    [
        ("$A", [3, 4, 5, 6], 2),
        ("<s> $A", [0, 3, 4, 5, 6], 3),
        ("<s> $A </s>", [0, 3, 4, 5, 6, 1], 3),
    ],
)
def test_only_the_answer_has_labels(prompt, answer, template, ids, masked):
    labels = [-100] * masked + ids[masked:]
    expected = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
    assert completions(tokenizer(template), iter([prompt]), (answer,)) == [expected]


@pytest.mark.parametrize(
    ("prompts", "answers", "error", "message"),
    [
        ("Rome", " is", TypeError, "prompts is one str"),
        (["Rome"], [None], TypeError, "Item 0 of answers"),
        (["Rome"], [" is", " in"], ValueError, "1 prompts and 2 answers"),
        ([""], ["Rome"], ValueError, "one token"),
        (["Rome"], [""], ValueError, "adds no token"),
    ],
)
def test_mistakes(prompts, answers, error, message):
    with pytest.raises(error, match=message):
        completions(tokenizer(), prompts, answers)
