"""Fast, exact generalization diagnostics for PyTorch models."""

from gengap_fast.curvature.fitted import Curvature, fit_curvature, load_curvature
from gengap_fast.kernels.dispatch import active_backend, use_backend
from gengap_fast.metrics.clustering import Clustering, elasticity_clustering
from gengap_fast.metrics.distance import (
    LayerGeometry,
    layer_angle_distance,
    layer_geometry,
    pairwise_angle_distance,
    zeta,
)
from gengap_fast.metrics.elasticity import kernelized_similarity, relative_similarity
from gengap_fast.metrics.gram import fallback_parameters, gradient_gram
from gengap_fast.metrics.influence import (
    TopInfluences,
    influence_scores,
    mean_influence,
    self_influence,
    top_influences,
)
from gengap_fast.metrics.sensitivity import ClassSensitivity, class_sensitivity
from gengap_fast.metrics.stiffness import ClassStiffness, class_stiffness, stiffness
from gengap_fast.training.monitor import Monitor

__version__ = "0.1.0"

__all__ = [
    "ClassSensitivity",
    "ClassStiffness",
    "Clustering",
    "Curvature",
    "LayerGeometry",
    "Monitor",
    "TopInfluences",
    "active_backend",
    "class_sensitivity",
    "class_stiffness",
    "elasticity_clustering",
    "fallback_parameters",
    "fit_curvature",
    "gradient_gram",
    "influence_scores",
    "kernelized_similarity",
    "layer_angle_distance",
    "layer_geometry",
    "load_curvature",
    "mean_influence",
    "pairwise_angle_distance",
    "relative_similarity",
    "self_influence",
    "stiffness",
    "top_influences",
    "use_backend",
    "zeta",
]
