"""Compiles the Triton kernels for a GPU that need not be there, and prints what came out as JSON.

Usage: python compile_for_gpu.py 90. The real launchers run, so each kernel is compiled with the
arguments and options that a GPU would get.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from gengap_fast.kernels import Factor
from gengap_fast.kernels import triton as backend
from gengap_fast.kernels.triton import launch as host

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


def launch_all(dtype):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    backend.layer_moments([empty(64, 64)], [empty(64, 64)])
    if dtype.itemsize == 2:
        backend.layer_moments([empty(64, 64)])
        return
    backend.layer_moments([empty(65)[1:]], [empty(64)], [(0.5, 2.0)])
    out = torch.zeros(64, 64, dtype=torch.float64)
    patches = empty(64, 32, 6, 6).unfold(2, 3, 1).unfold(3, 3, 1).permute(0, 2, 3, 1, 4, 5)
    convolution = Factor(patches, 2, 3), Factor(empty(64, 64, 4, 4).permute(0, 2, 3, 1), 2, 1)
    linear = Factor(empty(64, 1, 512)), Factor(empty(64, 1, 256))
    backend.factored_gram(out, *linear, *linear, bias=True, upper=True)
    backend.factored_gram(out, *convolution, *convolution)
    backend.example_gradients(empty(64, 288, 64), *convolution)
    backend.example_gradients(empty(64, 512, 256), *(Factor(empty(64, 64, k)) for k in (512, 256)))
    backend.dense_gram(out, empty(64, 4096), empty(64, 4096), upper=True)
    backend.pair_scores(out, *(empty(64, 513), empty(64, 256)) * 2, empty(256, 513))


def main(capability):
    report = []

    def compile_only(kernel, grid, *args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        ptx = compiled.asm["ptx"]
        report.append(
            {
                "kernel": compiled.name,
                "dtype": str(dtype),
                "target": re.search(r"\.target (sm_\d+)", ptx)[1],
                "tensor_cores": "mma" in ptx,
                "warpgroup": "wgmma" in ptx,
                "wide_loads": bool(WIDE_LOAD.search(ptx)),
                "atomics": "atom." in ptx,
                **resources(compiled),
                "shared_bytes": compiled.metadata.shared,
            }
        )

    triton.runtime.driver.set_active(AbsentGpu(capability))
    host.launch = compile_only
    host._generation = lambda device: capability // 10
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16):
        launch_all(dtype)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
