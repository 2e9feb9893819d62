"""Fast, exact generalization diagnostics for PyTorch models."""

from gengap_fast.curvature.fitted import Curvature, fit_curvature
from gengap_fast.kernels.dispatch import active_backend, use_backend
from gengap_fast.metrics.distance import (
    LayerGeometry,
    layer_angle_distance,
    layer_geometry,
    pairwise_angle_distance,
    zeta,
)
from gengap_fast.metrics.gram import gradient_gram, kernelized_similarity
from gengap_fast.metrics.sensitivity import ClassSensitivity, class_sensitivity
from gengap_fast.training.monitor import Monitor

__version__ = "0.1.0"

__all__ = [
    "ClassSensitivity",
    "Curvature",
    "LayerGeometry",
    "Monitor",
    "active_backend",
    "class_sensitivity",
    "fit_curvature",
    "gradient_gram",
    "kernelized_similarity",
    "layer_angle_distance",
    "layer_geometry",
    "pairwise_angle_distance",
    "use_backend",
    "zeta",
]
