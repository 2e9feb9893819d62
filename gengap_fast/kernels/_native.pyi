from collections.abc import Sequence

from torch import Tensor

_Matrix = tuple[Tensor, int]
_Factor = tuple[Tensor, int, int]

def instruction_sets() -> list[str]: ...
def has_threads() -> bool: ...
def fma_probe(isa: str, threads: int, rounds: int, /) -> float: ...
def layer_moments(
    isa: str,
    threads: int,
    out: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor] | None,
    scales: Sequence[tuple[float, float]] | None,
    /,
) -> None: ...
def factored_gram(
    isa: str,
    threads: int,
    out: Tensor,
    left_a: _Factor,
    left_s: _Factor,
    right_a: _Factor,
    right_s: _Factor,
    bias: bool,
    upper: bool,
    /,
) -> None: ...
def example_gradients(isa: str, threads: int, out: _Factor, a: _Factor, s: _Factor, /) -> None: ...
def squared_gradients(isa: str, threads: int, out: Tensor, a: _Factor, s: _Factor, /) -> None: ...
def dense_gram(
    isa: str, threads: int, out: Tensor, left: _Matrix, right: _Matrix, upper: bool, /
) -> None: ...
def pair_scores(
    isa: str,
    threads: int,
    out: Tensor,
    left_a: Tensor,
    left_s: Tensor,
    right_a: Tensor,
    right_s: Tensor,
    weights: Tensor,
    /,
) -> None: ...
def sketch_gradients(
    isa: str, threads: int, out: Tensor, a: _Factor, s: _Factor, scales: Tensor, first: int, /
) -> None: ...
def sign_scores(isa: str, threads: int, out: Tensor, codes: Tensor, levels: Tensor, /) -> None: ...
