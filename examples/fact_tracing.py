"""Teaches distilgpt2 invented facts with LoRA, and traces its answers back to the training rows.

It needs peft and gengap_fast[transformers]. The adapter and the index are kept in --out, so a
second run does not train again.
"""

import functools
import math
import tempfile

import torch
from matplotlib.figure import Figure
from peft import LoraConfig, PeftModel, get_peft_model
from sklearn.feature_extraction.text import TfidfVectorizer
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

from examples import facts
from examples.experiment import Experiment
from gengap_fast import TopInfluences, build_index, fit_curvature, influence_scores, top_influences
from gengap_fast.integrations.transformers import completions

NAME = "distilbert/distilgpt2"
ADAPTER = "*lora_*"
SHOWN = 4


def collate(tokenizer, examples):
    """Each answer is one token at the end, so the head is spared all other positions."""
    batch = DataCollatorForSeq2Seq(tokenizer)(examples)
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp_min(0)
    last = {"labels": batch["labels"][:, -2:], "logits_to_keep": torch.tensor([-2, -1])}
    return {**batch, "position_ids": positions, **last}


def train_adapter(tokenizer, train, options, seed, folder):
    faster = {"attn_implementation": "eager", "activation_function": "gelu_pytorch_tanh"}
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=options.dtype, **faster, **no_dropout)
    layers = ["c_attn", "c_proj", "c_fc"]
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=layers, fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    model = get_peft_model(base, config)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = TrainingArguments(
            scratch,
            per_device_train_batch_size=32,
            num_train_epochs=options.epochs,
            learning_rate=2e-3,
            warmup_steps=min(50, len(train) // 32),
            train_sampling_strategy="group_by_length",
            use_cpu=options.device == "cpu",
            save_strategy="no",
            report_to=[],
            seed=seed,
        )
        Trainer(model, arguments, functools.partial(collate, tokenizer), train).train()
    model.save_pretrained(folder)


@torch.no_grad()
def answered_rightly(model, tokenizer, test):
    found = []
    for first in range(0, len(test), 100):
        batch = {
            k: x.to(model.device) for k, x in collate(tokenizer, test[first : first + 100]).items()
        }
        found += (model(**batch).logits[:, 0].argmax(1) == batch["labels"][:, 1]).tolist()
    return [number for number, is_right in enumerate(found) if is_right]


def by_word_overlap(rows, questions):
    words = TfidfVectorizer(token_pattern=r"\w+")
    left = words.fit_transform(row.text for row in rows)
    return torch.tensor((left @ words.transform(q.text for q in questions).T).toarray()).argmax(0)


def first_rows(model, train, test, options, folder):
    """For each method, the row that it ranks first for each question. And the exact top few."""
    curvature = fit_curvature(model, train[: options.fitted], params=ADAPTER)
    index = build_index(model, train, folder, curvature=curvature, example_bytes=options.bytes)
    cosines = influence_scores(model, train, test, curvature=curvature, normalize=True)
    identity = top_influences(
        model, train, test, 1, curvature="identity", normalize=True, params=ADAPTER
    )
    scores, indices = cosines.T.topk(SHOWN)
    return {
        "identity, normalized": identity.indices[:, 0],
        # A question's own length changes no rank, so this takes no further pass.
        "EK-FAC": (cosines * index.self_influence[:, None].sqrt()).argmax(0),
        "EK-FAC, normalized": indices[:, 0],
        "the index": index.top(test, 1, normalize=True).indices[:, 0],
        "the index, reranked": index.top(test, 1, normalize=True, train=train).indices[:, 0],
    }, TopInfluences(indices[:SHOWN], scores[:SHOWN])


def main(arguments=None):
    quick = {"facts": 2, "epochs": 8}
    sizes = {"facts": 1000, "questions": 500, "fitted": 1000, "bytes": 4096, "epochs": 15}
    experiment = Experiment(__doc__, arguments, quick, **sizes, dtype="float32", seeds=1)
    options = experiment.options
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>", padding_side="left")
    for seed in experiment.seeds():
        rows, questions = facts.invented(options.facts, seed)
        train, test = (
            completions(tokenizer, [x.prompt for x in side], [x.answer for x in side])
            for side in (rows, questions)
        )
        folder = options.out / f"facts-{options.facts}-{options.epochs}-{options.dtype}-{seed}"
        if not (folder / "adapter_config.json").exists():
            train_adapter(tokenizer, train, options, seed, folder)
        base = AutoModelForCausalLM.from_pretrained(NAME)
        model = PeftModel.from_pretrained(base, folder).to(options.device)

        right = answered_rightly(model, tokenizer, test)
        experiment.record("the model", {"answers rightly, %": 100 * len(right) / len(test)})
        if not right:
            raise SystemExit("The model answers no question rightly. Train for more --epochs.")
        asked = right[: options.questions]
        questions, test = ([side[number] for number in asked] for side in (questions, test))
        index_folder = folder / f"index-{options.bytes}-{options.fitted}"
        firsts, top = first_rows(model, train, test, options, index_folder)
        for method, found in ({"word overlap": by_word_overlap(rows, questions)} | firsts).items():
            pairs = zip(found.tolist(), questions, strict=True)
            hits = sum(rows[row].fact == question.fact for row, question in pairs) / len(asked)
            error = math.sqrt(hits * (1 - hits) / len(asked))
            experiment.record(
                method, {"right fact first, %": 100 * hits, "standard error": 100 * error}
            )

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    top.plot(figure.subplots(), train=[x.text for x in rows], test=[x.text for x in questions])
    return experiment.finish("fact_tracing", figure)


if __name__ == "__main__":
    main()
