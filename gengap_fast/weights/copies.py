"""A state dict that holds the network more than once, as a model and its moving average."""

from collections.abc import Sequence
from dataclasses import replace

from gengap_fast.common.messages import Refusal, listed, warn
from gengap_fast.common.naming import Selection
from gengap_fast.weights.files.nesting import USUAL_KEYS
from gengap_fast.weights.names import without_wrappers
from gengap_fast.weights.sources import Source


def with_one_copy(sources: Sequence[Source], selection: Selection | None) -> list[Source]:
    """Cuts each side that holds several copies of the smallest side down to the intended one."""
    smallest = min(sources, key=lambda source: len(source.tensors))
    return [
        _one_copy(source, smallest, selection)
        if len(source.tensors) > 1.5 * len(smallest.tensors)
        else source
        for source in sources
    ]


def _one_copy(source: Source, network: Source, selection: Selection | None) -> Source:
    wanted = {without_wrappers(name): t.shape for name, t in network.tensors.items() if t.ndim > 1}
    keys = {name: without_wrappers(name) for name in source.tensors}
    shapes = {keys[name]: tensor.shape for name, tensor in source.tensors.items()}
    first = next(iter(wanted), None)
    starts = [k.removesuffix(first) for k in shapes if first and f".{k}".endswith(f".{first}")]
    prefixes = [p for p in starts if all(shapes.get(p + k) == shape for k, shape in wanted.items())]
    if len(prefixes) < 2:
        return source
    homes = {
        name: max((prefix for prefix in prefixes if key.startswith(prefix)), key=len, default=None)
        for name, key in keys.items()
    }
    chosen = {
        name
        for name, tensor in source.tensors.items()
        if homes[name] is not None
        and (selection is None or selection.chooses(name, [keys[name]], tensor))
    }
    meant = {homes[name] for name in chosen}
    if len(meant) != 1:
        meant = {prefix for prefix in prefixes if prefix[:-1] in USUAL_KEYS}
        way_out = f"Choose one with layers=, as '{prefixes[-1]}*.weight' does, or pass it alone."
        holds = f"{source.label} holds the network under each of the prefixes {listed(prefixes)}."
        if len(meant) != 1:
            raise Refusal(f"{holds} {way_out}")
        warn(f"{holds} Reading the one under {listed(meant)}. {way_out}")
    return replace(
        source,
        tensors={name: t for name, t in source.tensors.items() if homes[name] in meant},
        buffers={name: t for name, t in source.buffers.items() if name.startswith(tuple(meant))},  # type: ignore[arg-type]
        is_one_copy=True,
    )
