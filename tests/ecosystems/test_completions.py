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


@pytest.mark.parametrize("template", ["$A", "<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize("opening", ["{{ bos_token }}", "", "Italy"])
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Italy"}]])
def test_a_chat_has_the_tokens_of_its_template(template, opening, system):
    own = tokenizer(template)
    own.bos_token = "<s>"
    turns = "{% for m in messages %} {{ 'in' if m.role == 'user' else 'is' }} {{ m.content }}"
    own.chat_template = opening + turns + "{% endfor %}{{ ' is' if add_generation_prompt }}"
    chat = [*system, {"role": "user", "content": "Rome"}, {"role": "assistant", "content": "Italy"}]
    prompt = own.apply_chat_template(chat[:-1], tokenize=False, add_generation_prompt=True)
    ids = own.apply_chat_template(chat, return_dict=True)["input_ids"]
    chatted, plain = completions(own, [prompt, "Rome is"], [" Italy", " in"])
    assert (chatted["input_ids"], chatted["labels"]) == (ids, [-100] * (len(ids) - 1) + ids[-1:])
    assert plain["input_ids"] == own("Rome is in")["input_ids"]
