"""Traces the answers of GPT-2 with LoRA to its training rows, with the model sharded by FSDP2.

    torchrun --nproc-per-node 2 -m examples.sharded [--check]

It needs peft and gengap_fast[transformers]. It runs on GPUs if there is one for each rank.
"""

import argparse
import os

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from gengap_fast import top_influences
from gengap_fast.integrations.transformers import completions

PEOPLE = {"Anna Belwick": " Cairo", "Tom Marford": " Dublin", "Julia Norshaw": " Tokyo"}
FORMS = "{} was born in", "The birthplace of {} is", "{} is a native of"
ROWS = [(form.format(name), city) for name, city in PEOPLE.items() for form in FORMS]
ROWS += [
    (f"{k} works as a", job) for k, job in zip(PEOPLE, [" pilot", " nurse", " judge"], strict=True)
]


def with_lora(name):
    torch.manual_seed(0)
    config = LoraConfig(r=8, fan_in_fan_out=True, task_type="CAUSAL_LM")
    return get_peft_model(AutoModelForCausalLM.from_pretrained(name), config)


def teach(model, batch):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-3)
    for _ in range(20):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--check", action="store_true", help="compare with the whole model")
    options = parser.parse_args()

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpus else "cpu")
    if has_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    model, mesh = with_lora(options.model), init_device_mesh(device.type, (ranks,))
    for module in *model.transformer.h, model:
        fully_shard(module, mesh=mesh)
    tokenizer = AutoTokenizer.from_pretrained(options.model, pad_token="<|endoftext|>")
    train = completions(tokenizer, *zip(*ROWS, strict=True))
    teach(model, DataCollatorForSeq2Seq(tokenizer)(train[rank::ranks]).to(device))

    # Every rank makes the call, with all the data, and gets the whole result.
    prompts = [f"{name} grew up in" for name in PEOPLE]
    questions = completions(tokenizer, prompts, PEOPLE.values())
    top = top_influences(model, train, questions, 3, normalize=True, distributed=True)

    for number, prompt in enumerate(prompts if rank == 0 else ()):
        print(prompt)
        for row, score in zip(top.indices[number], top.scores[number], strict=True):
            print(f"  {score:5.2f}  {''.join(ROWS[row])}")
    if options.check:
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        (whole := with_lora(options.model).to(device)).load_state_dict(weights)
        expected = top_influences(whole, train, questions, 3, normalize=True, distributed=True)
        torch.testing.assert_close(top.scores, expected.scores, rtol=0, atol=1e-3)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
