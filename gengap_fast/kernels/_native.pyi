from collections.abc import Sequence

_Capsule = object
_Matrix = tuple[_Capsule, int]
_Factor = tuple[_Capsule, int, int]

def instruction_sets() -> list[str]: ...
def has_threads() -> bool: ...
def fma_probe(isa: str, threads: int, rounds: int, /) -> float: ...
def layer_moments(
    isa: str,
    threads: int,
    out: _Capsule,
    a: Sequence[_Capsule],
    b: Sequence[_Capsule] | None,
    scales: Sequence[tuple[float, float]] | None,
    /,
) -> None: ...
def factored_gram(
    isa: str,
    threads: int,
    out: _Capsule,
    left_a: _Factor,
    left_s: _Factor,
    right_a: _Factor,
    right_s: _Factor,
    bias: bool,
    upper: bool,
    /,
) -> None: ...
def example_gradients(isa: str, threads: int, out: _Factor, a: _Factor, s: _Factor, /) -> None: ...
def dense_gram(
    isa: str, threads: int, out: _Capsule, left: _Matrix, right: _Matrix, upper: bool, /
) -> None: ...
def pair_scores(
    isa: str,
    threads: int,
    out: _Capsule,
    left_a: _Capsule,
    left_s: _Capsule,
    right_a: _Capsule,
    right_s: _Capsule,
    weights: _Capsule,
    /,
) -> None: ...
