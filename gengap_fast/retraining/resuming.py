"""Tells whether a folder's runs are of this recipe, which is code, by taking one again."""

from collections.abc import Callable

import torch
from torch import nn

from gengap_fast.common import tolerances
from gengap_fast.common.messages import Refusal
from gengap_fast.gradients.engine.cells import Cell
from gengap_fast.gradients.engine.context import CallContext
from gengap_fast.gradients.engine.resume import MACHINE_STAGE, START_AGAIN
from gengap_fast.gradients.model.copies import copy_of
from gengap_fast.storage.records import Record, Tensors

# How many times farther than a replay lies from another it may lie from the stored run.
_LEEWAY = 4


def require_replayed(
    context: CallContext,
    start: nn.Module,
    cell: Cell | None,
    again: Callable[[nn.Module, Cell], Tensors],
    rounding: float,
) -> None:
    """Raises unless `again` gives the first rows of the stored `cell`, if there is one.

    Training magnifies rounding. So where the bits differ, a second replay shows what is usual.
    """
    own = {"machine": _machine(context.device)}
    stored = context.store.stage(MACHINE_STAGE, lambda: Record({} if cell else own, {})).fields
    if cell is None:
        return
    before, eps = context.store.read(cell), torch.finfo(context.runner.model_dtype).eps
    rounding = rounding if stored == own else max(rounding, tolerances.REPLAY_ELSEWHERE * eps)

    def compared(cell: Cell) -> Tensors:
        first = again(start, cell)
        gaps = {k: before[k][: len(first[k])].dist(first[k]) for k in before.keys() & first.keys()}
        if far := [name for name, gap in gaps.items() if gap > rounding * first[name].norm()]:
            second = again(start if stored == own else _nudged(start, 16 * eps), cell)
            if "weights" in gaps and not first["weights"].equal(second["weights"]):
                # The gaps of a few values vary too much by chance to be compared.
                far = ["weights"] * ("weights" in far)
            far = [name for name in far if gaps[name] > _LEEWAY * first[name].dist(second[name])]
        return {"differs": torch.tensor(bool(far), device="cpu")}

    ((_, found),) = context.ranks.map(compared, [cell], is_long=True)
    if found["differs"]:
        raise Refusal(
            "resume_dir was left by a call with other settings: one of its runs, taken again, "
            "gives other values. Look for a change in the optimizer, the schedule, a hook, the "
            f"modules' settings, the loss or fit=. {START_AGAIN}"
        )


def _machine(device: torch.device) -> list[object]:
    """What decides how torch rounds."""
    is_cuda = device.type == "cuda"
    kind = (
        torch.cuda.get_device_name(device) if is_cuda else torch.backends.cpu.get_cpu_capability()
    )
    return [str(torch.__version__), kind, torch.get_num_threads()]


def _nudged(model: nn.Module, share: float) -> nn.Module:
    """A copy whose weights are off by rounding, as another machine's would soon be."""
    generator, other = torch.Generator().manual_seed(0), copy_of(model)
    for parameter in (p for p in other.parameters() if p.requires_grad):
        noise = torch.randn(parameter.shape, generator=generator, device="cpu")
        parameter.data *= 1 + share * noise.to(parameter)
    return other
