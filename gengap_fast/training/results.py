"""What probes return: kept, logged, and stored in a form that `weights_only` loading accepts."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from gengap_fast.bounds import Bound, NetworkConstants
from gengap_fast.common.tensors import from_array
from gengap_fast.metrics.clustering import Clustering
from gengap_fast.metrics.distance import LayerGeometry
from gengap_fast.metrics.distributional import Agreement, DistributionalGap, FeatureCalibration
from gengap_fast.metrics.neighbours import TopInfluences
from gengap_fast.metrics.noise import GradientNoise
from gengap_fast.metrics.sensitivity import ClassSensitivity
from gengap_fast.metrics.sharpness import Sharpness
from gengap_fast.metrics.similarity import ClassSimilarity
from gengap_fast.metrics.stiffness import ClassStiffness
from gengap_fast.weights.shards import whole

_RESULTS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        Agreement,
        Bound,
        ClassSensitivity,
        ClassSimilarity,
        ClassStiffness,
        Clustering,
        DistributionalGap,
        FeatureCalibration,
        GradientNoise,
        LayerGeometry,
        NetworkConstants,
        Sharpness,
        TopInfluences,
    )
}
_PLAIN = (bool, int, float, complex, str, type(None))


def detached(result: Any) -> Any:
    """A copy on the CPU that holds no graph, and shares no memory with the model."""
    if isinstance(result, Tensor):
        return whole(result).detach().to("cpu", copy=True)
    if isinstance(result, np.ndarray):
        return result.copy()
    if isinstance(result, Mapping):
        return {key: detached(value) for key, value in result.items()}
    if type(result) in (list, tuple):
        return type(result)(map(detached, result))
    if hasattr(result, "_make"):
        return result._make(map(detached, result))
    if fields := _fields(result):
        result = copy.copy(result)
        for name, value in fields.items():
            # The dataclass may be frozen.
            object.__setattr__(result, name, detached(value))
    return result


def scalars(results: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The single numbers, by name. Those inside a mapping or a dataclass are "name/key"."""
    found = {}
    for name, result in results.items():
        if isinstance(result, Tensor | np.ndarray | np.generic):
            result = result.item() if math.prod(result.shape) == 1 else None
        if isinstance(result, numbers.Real):
            found[f"{prefix}{name}"] = float(result)
        fields = _fields(result)
        if isinstance(result, Bound):
            fields = {"value": result.value, **result.terms}
        elif isinstance(result, Sharpness):
            fields = {"largest": result.eigenvalues[0]}
        elif type(result) in _RESULTS.values() and not isinstance(result, NetworkConstants):
            # Its counts and flags do not change with training.
            fields = {key: v for key, v in fields.items() if isinstance(v, Tensor) and not v.ndim}
        found |= scalars(fields, f"{prefix}{name}/")
    return found


def probe_curves(
    history: Mapping[str, Sequence[tuple[int, Any]]],
) -> dict[str, list[tuple[int, float]]]:
    """Each of the `scalars` in a monitor's `probe_history`, by step."""
    curves: dict[str, list[tuple[int, float]]] = {}
    for name, entries in history.items():
        for step, result in entries:
            for key, value in scalars({name: result}).items():
                curves.setdefault(key, []).append((step, value))
    return curves


def encoded(result: Any, changed: Callable[[str], None]) -> Any:
    """A probe's result in a storable form.

    Plain values and tensors stay as they are, and all else is `[kind, contents]`.
    """
    if type(result) in _PLAIN or type(result) is Tensor:
        return result
    if isinstance(result, np.ndarray | np.generic):
        if result.dtype.kind in "biufc" and result.dtype.char not in "gG":
            kind = "array" if isinstance(result, np.ndarray) else "scalar"
            return [kind, from_array(np.array(result))]
        result = result.tolist()
        return encoded(result if not isinstance(result, np.generic) else repr(result), changed)
    if type(result) in (list, tuple):
        return [type(result).__name__, [encoded(item, changed) for item in result]]
    kind = type(result).__name__ if type(result) in _RESULTS.values() else "dict"
    fields = _fields(result)
    if kind == "dict" and not isinstance(result, Mapping):
        changed(f"a {type(result).__name__} as {'a dict' if fields else 'its repr'}")
        if not fields:
            return repr(result)
    return [kind, [encoded(item, changed) for item in fields.items()]]


def decoded(stored: Any) -> Any:
    if not isinstance(stored, list):
        return detached(stored)
    kind, contents = stored
    if kind in ("array", "scalar"):
        array = detached(contents).numpy()
        return array if kind == "array" else array[()]
    items = map(decoded, contents)
    if kind in _RESULTS:
        return _RESULTS[kind](**dict(items))
    return {"list": list, "tuple": tuple, "dict": dict}[kind](items)


def _fields(result: Any) -> Mapping[Any, Any]:
    if dataclasses.is_dataclass(result) and not isinstance(result, type):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        return dict(result._asdict())
    if isinstance(result, SimpleNamespace):
        return vars(result)
    return result if isinstance(result, Mapping) else {}
