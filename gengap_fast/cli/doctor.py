"""`gengap doctor`: what is installed, and whether each kernel gives right results here."""

import importlib.metadata
import platform

import torch

from gengap_fast.cli.trial import run_trial
from gengap_fast.common.memory import size_text
from gengap_fast.common.results import table
from gengap_fast.kernels import selfcheck
from gengap_fast.kernels.dispatch import active_backend, load_backend


def run_doctor(is_full: bool) -> int:
    """Returns 1 if a result is wrong, or if a device lacks its compiled kernels."""
    cpu = torch.device("cpu")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    compiled, triton = load_backend("cpu"), load_backend("triton")
    facts = {name: _version(name) for name in ("gengap_fast", "torch", "triton", "numpy")}
    facts["python"] = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    if isinstance(compiled, ImportError):
        facts["C++ kernels"] = f"missing ({compiled})"
    else:
        facts["instruction set"] = compiled.instruction_set()
        facts["threads"] = str(compiled.thread_count())
    facts["GPUs"] = ", ".join(map(_card, gpus)) or "none"
    if gpus:
        facts["CUDA"] = (
            f"{torch.version.cuda or torch.version.hip}, cuDNN {torch.backends.cudnn.version()}"
        )
    for device in (cpu, *gpus):
        facts[f"back end on {device}"] = active_backend(device)
    for name, value in facts.items():
        print(f"{name + ':':20}{value}")

    checked = [("cpu", compiled, cpu), *(("triton", triton, gpu) for gpu in gpus)]
    if not isinstance(triton, ImportError) and triton.INTERPRETED:
        checked[1:] = [("triton", triton, cpu)]
    faults = []
    rows = [["kernel", *(f"{name} on {device}" for name, _, device in checked)]]
    for kernel in selfcheck.KERNELS:
        rows.append([kernel])
        for name, module, device in checked:
            if isinstance(module, ImportError):
                found = [f"The {name} back end cannot be loaded: {module}"]
            else:
                found = [
                    f"{kernel} ({name}, {dtype}): {fault}"
                    for dtype in selfcheck.dtypes_of(kernel)
                    if (fault := selfcheck.find_fault(module, kernel, device, dtype))
                ]
            rows[-1].append("FAILED" if found else "ok")
            faults += found
    print(f"\nEach kernel against its float64 reference:\n{table(rows)}")
    for device in (gpus[:1] or [cpu]) if is_full else ():
        faults += run_trial(device)
    for fault in dict.fromkeys(faults):
        print(fault)
    return 1 if faults else 0


def _card(gpu: torch.device) -> str:
    card = torch.cuda.get_device_properties(gpu)
    return f"{card.name} (sm_{card.major}{card.minor}, {size_text(card.total_memory)})"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
