"""Compiles the Triton kernels for a GPU that need not be there, and prints what came out as JSON.

Run it as a module, with a compute capability such as 90, and "checks" for the cases that check each
kernel on first use, or "models" for those and then whole calls on five models. The real launchers
run, so each kernel is compiled with the arguments and options that a GPU would get.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel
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


def compile_checks(dtypes):
    for kernel, case in selfcheck._CASES.items():
        for dtype in set(dtypes) & set(selfcheck.dtypes_of(kernel)):
            yield dtype
            list(case(backend, lambda *shape, dtype=dtype: torch.zeros(shape, dtype=dtype)))


def compile_models():
    """Each kernel call is compiled for Triton, whatever "auto" would do, and run in plain torch."""

    def run(kernel, samples, *operands, **options):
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
    builds = {}

    def compile_only(kernel, *args, grid, warmup, **options):
        compiled = run(kernel, *args, grid=grid, warmup=True, **options)
        if compiled.hash in builds:
            return
        ptx = compiled.asm["ptx"]
        builds[compiled.hash] = {
            "kernel": compiled.name,
            "for": str(purpose),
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
    dtypes = torch.float32, torch.float64, torch.bfloat16, torch.float16
    for purpose in compile_checks(dtypes if what == "checks" else dtypes[:1]):  # noqa: B007
        pass
    if what == "models":
        purpose = "a model"
        compile_models()
    print(json.dumps(list(builds.values())))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
