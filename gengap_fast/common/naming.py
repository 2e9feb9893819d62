"""Names of parameters without their wrappers, and choosing among them."""

from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase

from torch import Tensor, nn

from gengap_fast.common.messages import Refusal, listed

Selector = str | Iterable[str] | Callable[[str, Tensor], bool]

WRAPPER_NAMES = frozenset(
    {"_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
)
PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def walk_modules(model: nn.Module) -> list[tuple[str, str, nn.Module]]:
    """(prefix without wrappers, prefix with them, module) for each name of each submodule."""
    found = []
    pending: list[tuple[str, str, nn.Module, tuple[nn.Module, ...]]] = [("", "", model, ())]
    while pending:
        plain, raw, module, parents = pending.pop()
        found.append((plain, raw, module))
        if children := module._modules:
            parents = (*parents, module)
            is_wrapper = isinstance(module, PARALLEL_WRAPPERS)
            for name, child in reversed(list(children.items())):
                # Fabric holds its model under a second name too.
                if child is not None and child not in parents and name != "_original_module":
                    prefix = plain if is_wrapper or name in WRAPPER_NAMES else f"{plain}{name}."
                    pending.append((prefix, f"{raw}{name}.", child, parents))
    return found


class Selection:
    """Applies the glob patterns or the predicate that were passed as `argument`."""

    def __init__(self, selector: Selector, argument: str) -> None:
        self._argument = argument
        self._predicate = selector if callable(selector) else None
        self._patterns: list[str] = []
        if not callable(selector):
            several = isinstance(selector, Iterable) and not isinstance(selector, str)
            patterns: list[object] = list(selector) if several else [selector]
            for pattern in patterns:
                if not isinstance(pattern, str):
                    raise Refusal(
                        f"{argument}= takes glob patterns on names, or a predicate "
                        f"(name, tensor) -> bool, not a {type(pattern).__name__}."
                    )
                self._patterns.append(pattern)
        self._used: set[str] = set()
        self._chose_any = False

    def chooses(self, name: str, spellings: Collection[str], tensor: Tensor) -> bool:
        """Whether the tensor is chosen. A pattern may match `name` or any other spelling of it."""
        matches = self.matches([name, *spellings])
        self._used |= matches
        chosen = bool(self._predicate(name, tensor) if self._predicate else matches)
        self._chose_any |= chosen
        return chosen

    def matches(self, names: Collection[str]) -> set[str]:
        """The patterns that match any of the names."""
        return {
            pattern
            for pattern in self._patterns
            if any(name == pattern or fnmatchcase(name, pattern) for name in names)
        }

    def require_matches(self, names: Iterable[str]) -> None:
        """Raises if a pattern has matched nothing, or nothing has been chosen."""
        unused = [pattern for pattern in self._patterns if pattern not in self._used]
        if unused or not self._chose_any:
            what = f"The pattern {listed(unused)} in " if unused else ""
            raise Refusal(
                f"{what}{self._argument}= matches nothing. The names are {listed(names, 8)}. "
                "A pattern must match a whole name, as 'encoder.*' or '*.weight' would."
            )
