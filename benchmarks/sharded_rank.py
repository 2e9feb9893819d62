"""One rank of test_sharded.py: python -m benchmarks.sharded_rank FOLDER JOB SHARDED RANK SIZE"""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks import workloads
from benchmarks.timing import with_peak_memory
from gengap_fast import fit_curvature, influence_scores, self_influence
from gengap_fast.common.lazy import Lazy, at_home
from gengap_fast.curvature.fitted import record_of
from gengap_fast.gradients.engine import link

# The blocks, the training texts and their length, whether it has LoRA, and the working memory.
JOBS = {
    "memory": (16, 64, 16, False, "256MiB"),
    "full": (4, 384, 64, False, "2GiB"),
    "lora": (4, 768, 64, True, "2GiB"),
}


def llama(blocks, has_lora):
    torch.manual_seed(0)
    sizes = {"vocab_size": 1024, "hidden_size": 512, "intermediate_size": 1024}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=blocks, num_attention_heads=8))
    layers = model.model.layers
    if has_lora:
        model = get_peft_model(
            model, LoraConfig(target_modules="all-linear", init_lora_weights=False)
        )
    return model, layers


def traffic_over_formula(model, data, curvature, counts, size):
    """What a rank receives while it scores a few examples, over what the guide's formula gives."""
    counts.update(received=0, passes=0)
    with mock.patch("torch.autograd.grad", wraps=torch.autograd.grad) as backward:
        options = {"curvature": curvature, "n_train": curvature.n_train, "batch_size": 1}
        self_influence(model, data, distributed=True, **options)
    # Two more, in which the weights are compared with the other ranks' and the curvature's.
    passes, batches = counts["passes"] + backward.call_count + 2, len(data["labels"]) // size
    factors = 4 * sum(tensor.numel() for tensor in record_of(curvature).tensors.values())
    return counts["received"] / (
        (passes * counts["weights"] + batches * factors) * (size - 1) / size
    )


def main(folder, job, is_sharded, rank, size):
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/group", rank=rank, world_size=size
    )
    blocks, count, length, has_lora, memory = JOBS[job]
    # What a first call loads is no part of the job.
    small, _ = llama(1, has_lora)
    influence_scores(small, *[workloads.texts(small, 2, 4)] * 2)
    del small
    with_peak_memory(int, torch.device("cpu"))
    idle = psutil.Process().memory_info().rss

    model, layers = llama(blocks, has_lora)
    train, test = (workloads.texts(model, own, length) for own in (count, 4))
    found = {
        "weights": sum(parameter.nbytes for parameter in model.parameters()),
        "received": 0,
        "passes": 0,
    }
    for module in (*layers, model) if is_sharded else ():
        fully_shard(module, mesh=init_device_mesh("cpu", (size,)))
    transfer, curvatures = link._transfer, []

    def counted(sends, receipts):
        found["received"] += sum(tensor.nbytes for tensor, _ in receipts)
        transfer(sends, receipts)

    def call():
        found["before"], options = psutil.Process().memory_info().rss, {"max_memory": memory}
        options["distributed"] = size > 1
        if job != "memory":
            return influence_scores(model, train, test, **options)
        curvatures.append(curvature := fit_curvature(model, train, **options))
        tensors = record_of(curvature).tensors.values()
        found["curvature"] = sum(x.nbytes for x in tensors)
        found["held"] = sum(x.nbytes for x in map(at_home, tensors) if not isinstance(x, Lazy))
        return influence_scores(model, train, test, curvature=curvature, **options)

    link._transfer = counted
    layers[0].register_forward_hook(lambda *_: found.update(passes=found["passes"] + 1))
    dist.barrier()
    start = time.perf_counter()
    added, scores = with_peak_memory(call, torch.device("cpu"))
    found |= {"seconds": time.perf_counter() - start, "peak": found["before"] + added - idle}
    if job == "memory" and is_sharded:
        found["traffic"] = traffic_over_formula(model, test, curvatures[0], found, size)
    (folder / f"{rank}.json").write_text(json.dumps(found | {"scores": scores.tolist()}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], *map(int, sys.argv[3:]))
