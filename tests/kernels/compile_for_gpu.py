"""Compiles the Triton kernels for a GPU that need not be there, and prints what came out as JSON.

Run it as a module, with a compute capability such as 90, and "checks" for the cases that check each
kernel on first use, or "models" for whole calls on five models, with the checks that they need. The
real launchers run, so each kernel gets the arguments and options that it would on a GPU.
"""

import functools
import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget

import gengap_fast as gf
from gengap_fast import kernels
from gengap_fast.kernels import reference, selfcheck
from gengap_fast.kernels import triton as backend
from gengap_fast.kernels.triton import launch as host
from tests import zoo

# Of 16 bytes a thread, into registers or into shared memory.
WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.cg\.shared\.global")


class AbsentGpu:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        found = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True))
        return {"registers": int(found[1]), "stack_bytes": int(found[2])}


def compile_check(kernel, dtype):
    list(selfcheck._CASES[kernel](backend, lambda *shape: torch.zeros(shape, dtype=dtype)))


def compile_models(check):
    """Each kernel call is compiled for Triton, whatever "auto" would do, and run in plain torch."""
    from transformers import GPT2Config, GPT2LMHeadModel

    def run(kernel, samples, *operands, **options):
        for sample in samples:
            check(kernel, sample.dtype)
        getattr(backend, kernel)(*operands, **options)
        return getattr(reference, kernel)(*operands, **options)

    kernels.run = run
    sizes = {"n_embd": 24, "n_head": 2, "n_layer": 1, "vocab_size": 50}
    ids = torch.randint(50, (9, 11))
    sequence = nn.Conv1d(3, 6, 4, 2, groups=3), nn.GELU(), nn.Flatten(), nn.Linear(54, 3)
    wide = nn.Linear(64, 128), nn.LayerNorm(128), nn.ReLU(), nn.Linear(128, 16)
    for model, data in (
        (zoo.mlp(), zoo.labelled(33, 6)),
        (zoo.cnn(), zoo.labelled(16, 2, 8, 8)),
        (nn.Sequential(*sequence), zoo.labelled(7, 3, 20)),
        (nn.Sequential(*wide), zoo.labelled(64, 64)),
        (GPT2LMHeadModel(GPT2Config(**sizes)), {"input_ids": ids, "labels": ids}),
    ):
        gf.gradient_gram(model, data)
        gf.influence_scores(model, data, data)
        gf.layer_angle_distance(model, model)


def main(capability, what):
    builds, purposes = {}, ["a model"]

    @functools.cache
    def check(kernel, dtype):
        purposes.append(str(dtype))
        compile_check(kernel, dtype)
        purposes.pop()

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash in builds:
            return
        ptx = compiled.asm["ptx"]
        builds[compiled.hash] = {
            "kernel": compiled.name,
            "for": purposes[-1],
            "aligned": options.get("ALIGNED"),
            "target": re.search(r"\.target (sm_\d+)", ptx)[1],
            "tensor_cores": "mma" in ptx,
            "warpgroup": "wgmma" in ptx,
            "wide_loads": bool(WIDE_LOAD.search(ptx)),
            "atomics": "atom." in ptx,
            **resources(compiled),
            "shared_bytes": compiled.metadata.shared,
        }

    triton.runtime.driver.set_active(AbsentGpu(capability))
    run, triton.JITFunction.run = triton.JITFunction.run, compile_only
    host._generation = lambda device: capability // 10
    if what == "models":
        compile_models(check)
    else:
        for kernel in selfcheck.KERNELS:
            for dtype in selfcheck.dtypes_of(kernel):
                check(kernel, dtype)
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
