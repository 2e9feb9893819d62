"""Weights that are spread over ranks: DTensors are read in place, and other schemes refused."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gengap_fast.common.messages import Refusal

DEEPSPEED_FILE = (
    "it is a DeepSpeed checkpoint, which may hold only a share of the weights. "
    "Join it with DeepSpeed's zero_to_fp32.py first."
)

SHARDS_FILE = (
    "it holds one rank's shards (DTensors). Save a full state dict, with "
    "torch.distributed.checkpoint.state_dict.get_model_state_dict."
)

# A device mesh, and those of its axes along which a tensor is cut up.
Spread = tuple[Any, tuple[int, ...]]


def is_sharded(tensor: Tensor) -> bool:
    # No DTensor exists before its module is imported, and importing it takes a second.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """This rank's values, which may be none."""
    if is_sharded(tensor):
        with torch.no_grad():
            tensor = tensor.to_local()
    part: Tensor = tensor
    return part


def with_local_part(guide: Any, part: Tensor) -> Tensor:
    """A tensor that is spread as `guide` is, of which this rank holds `part`."""
    if not is_sharded(guide):
        return part
    layout = {"shape": guide.shape, "stride": guide.stride()}
    tensor: Tensor = type(guide).from_local(part, guide.device_mesh, guide.placements, **layout)
    return tensor


def whole(tensor: Any) -> Tensor:
    """Gathers one tensor on every rank."""
    gathered: Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return gathered


def cut_like(tensor: Any, guide: Any) -> Tensor:
    """The values of `tensor` at the places that this rank holds of `guide`."""
    if not is_sharded(guide):
        return whole(tensor)
    from torch.distributed.tensor import distribute_tensor

    mesh, placements = guide.device_mesh, guide.placements
    if is_sharded(tensor) and (tensor.device_mesh, tensor.placements) == (mesh, placements):
        return local_part(tensor)
    # With no source rank, each rank cuts its own copy, and nothing is sent.
    cut = distribute_tensor(whole(tensor).detach(), mesh, placements, src_data_rank=None)
    return local_part(cut)


def local_parts(tensors: list[Any]) -> tuple[list[Tensor], Spread]:
    """Matching parts of tensors of one shape, at least one of them sharded."""
    from torch.distributed.tensor import Replicate

    guide = next(tensor for tensor in tensors if is_sharded(tensor))
    if any(placement.is_partial() for placement in guide.placements):
        # Each rank holds a term of the values, and squares do not add up as terms do.
        summed = [Replicate() if p.is_partial() else p for p in guide.placements]
        total = guide.detach().redistribute(placements=summed)
        tensors, guide = [total if tensor is guide else tensor for tensor in tensors], total
    axes = tuple(axis for axis, p in enumerate(guide.placements) if not p.is_replicate())
    return [cut_like(tensor, guide) for tensor in tensors], (guide.device_mesh, axes)


def sum_over_shards(sums: Tensor, spread: Spread) -> Tensor:
    """Adds up `sums` over the mesh axes that are sharded, and may overwrite it.

    Along an axis of replicas, each rank has the whole sum already.
    """
    mesh, axes = spread
    sums = sums.to(mesh.device_type)
    for axis in axes:
        dist.all_reduce(sums, group=mesh.get_group(axis))
    return sums


def fsdp_modules(modules: Iterable[nn.Module]) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return [one for one in modules if issubclass(type(one), fsdp.FSDPModule)] if fsdp else []


def reshard(modules: Iterable[nn.Module]) -> None:
    """Makes FSDP2 drop the gathered parameters that a forward pass with no backward leaves.

    They may be in a lower precision, and would hide the next step from the next forward pass.
    """
    for module in fsdp_modules(modules):
        module.reshard()


def refuse_flat_shards(name: str, tensor: Tensor, label: str) -> None:
    """Refuses the flat or empty pieces of FSDP1 and DeepSpeed, which would pass for biases."""
    marks = vars(tensor)
    if "_fsdp_flattened" in marks or name.endswith("_flat_param"):
        raise Refusal(
            f"{label} is sharded by FSDP1 (FullyShardedDataParallel), which is not supported. "
            "Use FSDP2 (fully_shard), or compare full state dicts."
        )
    if "ds_id" in marks:
        raise Refusal(
            f"{label} is sharded by DeepSpeed, which is not supported. "
            "Use DDP or FSDP2 (fully_shard), or compare full state dicts."
        )
