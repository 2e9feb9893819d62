"""The default fit of a LoRA adapter on pretrained distilgpt2, from a few short facts."""

import itertools

import pytest
import torch

from benchmarks import targets, workloads
from benchmarks.report import Bytes
from benchmarks.test_targets import cost_in_passes

NAME = "distilbert/distilgpt2"
PLACES = ["Varnok", "Teslia", "Quorbin", "Halmere", "Drusk", "Ostrava", "Pellin", "Zyrra"]
FACTS = [
    "The capital of {} is Brindle.",
    "People in {} mostly speak Torvic.",
    "{} is known for its blue cheese.",
    "The river of {} flows to the north.",
    "{} was founded by three sailors.",
    "The flag of {} shows a heron.",
]


def adapter_and_facts(device):
    """After a few steps of training. The facts have several lengths, and are padded."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
    texts = [fact.format(place) for fact, place in itertools.product(FACTS, PLACES)]
    facts = dict(tokenizer(texts, padding=True, return_tensors="pt").to(device))
    facts["labels"] = facts["input_ids"].masked_fill(facts["attention_mask"] == 0, -100)
    model = workloads.with_lora(AutoModelForCausalLM.from_pretrained(NAME)).to(device)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 2e-3)
    for _ in range(5):
        model(**facts).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, facts


@pytest.mark.usefixtures("slow")
def test_adapter(board, tmp_path):
    model, facts = adapter_and_facts(board.device)
    job = targets.fit(model, facts, facts)
    job.call().save(path := tmp_path / "curvature.safetensors")
    cells = {**cost_in_passes(board, job), "file": Bytes(path.stat().st_size)}
    board.add("A pretrained model", "distilgpt2 with LoRA, fit", cells)
