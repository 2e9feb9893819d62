"""Finds the weights among the files of a folder."""

import re
from pathlib import Path

from gengap_fast.common.messages import Refusal, listed
from gengap_fast.weights.files.disk import unreadable
from gengap_fast.weights.shards import DEEPSPEED_FILE

# The names of transformers, diffusers and peft. A variant, such as "fp16", has three places.
_USUAL = re.compile(
    r"(?P<stem>model|pytorch_model|diffusion_pytorch_model|adapter_model)(?:\.(?P<a>[\w.-]+))?"
    r"\.(?P<format>safetensors|bin)"
    r"(?:(?:\.(?P<b>[\w.-]+))?(?P<index>\.index)(?:\.(?P<c>[\w.-]+))?\.json)?",
    re.IGNORECASE,
)
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_SHARD = re.compile(r"-\d+-of-\d+\.", re.IGNORECASE)
_INDEX = re.compile(r"\.index(\.[\w.-]+)?\.json$", re.IGNORECASE)
# Files that Trainer and accelerate keep beside the weights.
_TRAINING_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states|gengap_monitor)(_\d+)?\.\w+",
    re.IGNORECASE,
)


def weights_file(folder: Path) -> Path:
    names = sorted(entry.name for entry in folder.iterdir() if not entry.name.startswith("._"))
    unsharded = [name for name in names if not _SHARD.search(name)]
    if usual := [match for name in unsharded if (match := _USUAL.fullmatch(name))]:
        return folder / _preferred(folder, usual)
    if any(name.lower().endswith(".distcp") for name in names):
        raise unreadable(
            folder,
            "it is a distributed checkpoint. Join it with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save first.",
        )
    if "zero_to_fp32.py" in names:
        raise unreadable(folder, DEEPSPEED_FILE)
    indexes = [name for name in names if _INDEX.search(name)]
    files = [name for name in names if name.lower().endswith(_SUFFIXES)]
    if not indexes and any(map(_SHARD.search, files)):
        raise unreadable(folder, "it holds shards, but their index (*.index.json) is missing.")
    found = indexes + [n for n in files if n in unsharded and not _TRAINING_STATE.fullmatch(n)]
    if not found and (inner := [n for n in names if _config_in(folder / n)]):
        raise unreadable(folder, f"its adapters are in the folders {listed(inner)}. Pass one.")
    if not found:
        raise unreadable(folder, f"it holds no file that ends in {listed(_SUFFIXES)}.")
    if len(found) > 1:
        raise _several(folder, found)
    return folder / found[0]


def is_index(file: Path) -> bool:
    return file.suffix.lower() == ".json"


def adapter_config_of(file: Path) -> Path | None:
    """The configuration that peft saved beside `file`, if that holds an adapter."""
    return _config_in(file.parent) if file.name.lower().startswith("adapter_model") else None


def _config_in(folder: Path) -> Path | None:
    return max(folder.glob("adapter_config.[jJ][sS][oO][nN]"), default=None)


def _preferred(folder: Path, files: list[re.Match[str]]) -> str:
    """The file that transformers would choose: no variant, then safetensors, then a single file."""

    def variant(file: re.Match[str]) -> str | None:
        return file["a"] or file["b"] or file["c"]

    # A model beside an adapter may be its base, or may have it merged in already.
    if len({file["stem"].lower() == "adapter_model" for file in files}) > 1:
        raise _several(folder, [file[0] for file in files])
    files = [file for file in files if not variant(file)] or files
    if len(set(map(variant, files))) > 1:
        raise _several(folder, [file[0] for file in files])
    ranks = {file[0]: (file["format"].lower() == "bin", bool(file["index"])) for file in files}
    return min(ranks, key=lambda name: (ranks[name], not name.islower()))


def _several(folder: Path, names: list[str]) -> Refusal:
    return unreadable(folder, f"it holds several checkpoints: {listed(names)}. Pass one.")
