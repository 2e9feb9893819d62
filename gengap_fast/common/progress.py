"""Progress bars."""

import contextlib
from collections.abc import Callable, Iterator

Advance = Callable[[float], object]


@contextlib.contextmanager
def progress_bar(label: str, total: float, progress: bool | None) -> Iterator[Advance]:
    """Yields a function that advances a progress bar.

    With `progress=None`, the bar shows after a second, and only on a terminal or in a notebook.
    """
    if progress is False:
        yield lambda amount: None
        return
    from tqdm.auto import tqdm

    with tqdm(
        desc=label,
        total=total,
        disable=False if progress else None,
        delay=0 if progress else 1,
        leave=False,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    ) as bar:
        yield lambda amount: bar.update(min(amount, total - bar.n))
