"""Fast, exact generalization diagnostics for PyTorch models."""

from gengap_fast import bounds
from gengap_fast.curvature.fitted import Curvature, fit_curvature, load_curvature
from gengap_fast.experiments.corruption import corrupt_labels
from gengap_fast.experiments.randomization import RandomizationTest, randomization_test
from gengap_fast.experiments.twins import TwinRuns, twin_runs
from gengap_fast.index.building import build_index
from gengap_fast.index.questions import GradientIndex, load_index
from gengap_fast.kernels.dispatch import active_backend, use_backend
from gengap_fast.metrics.clustering import Clustering, elasticity_clustering
from gengap_fast.metrics.distance import (
    LayerGeometry,
    layer_angle_distance,
    layer_geometry,
    pairwise_angle_distance,
    zeta,
)
from gengap_fast.metrics.distributional import (
    Agreement,
    DistributionalGap,
    FeatureCalibration,
    agreement,
    distributional_gap,
    feature_calibration,
)
from gengap_fast.metrics.elasticity import kernelized_similarity, relative_similarity
from gengap_fast.metrics.gram import fallback_parameters, gradient_gram
from gengap_fast.metrics.influence import (
    influence_scores,
    mean_influence,
    self_influence,
    top_influences,
)
from gengap_fast.metrics.neighbours import TopInfluences
from gengap_fast.metrics.noise import GradientNoise, gradient_noise
from gengap_fast.metrics.normalized import normalized_loss
from gengap_fast.metrics.sensitivity import ClassSensitivity, class_sensitivity
from gengap_fast.metrics.sharpness import Sharpness, sharpness
from gengap_fast.metrics.similarity import ClassSimilarity, class_similarity
from gengap_fast.metrics.stiffness import ClassStiffness, class_stiffness, stiffness
from gengap_fast.metrics.tokens import token_influence
from gengap_fast.reporting.report import Report, report
from gengap_fast.retraining.influence import training_influence
from gengap_fast.retraining.results import Retraining, TrainingInfluence
from gengap_fast.retraining.retrain import retrain
from gengap_fast.training.examples import ExampleHistory
from gengap_fast.training.monitor import Monitor
from gengap_fast.training.stability import monitored_bound

__version__ = "0.3.0"

__all__ = [
    "Agreement",
    "ClassSensitivity",
    "ClassSimilarity",
    "ClassStiffness",
    "Clustering",
    "Curvature",
    "DistributionalGap",
    "ExampleHistory",
    "FeatureCalibration",
    "GradientIndex",
    "GradientNoise",
    "LayerGeometry",
    "Monitor",
    "RandomizationTest",
    "Report",
    "Retraining",
    "Sharpness",
    "TopInfluences",
    "TrainingInfluence",
    "TwinRuns",
    "active_backend",
    "agreement",
    "bounds",
    "build_index",
    "class_sensitivity",
    "class_similarity",
    "class_stiffness",
    "corrupt_labels",
    "distributional_gap",
    "elasticity_clustering",
    "fallback_parameters",
    "feature_calibration",
    "fit_curvature",
    "gradient_gram",
    "gradient_noise",
    "influence_scores",
    "kernelized_similarity",
    "layer_angle_distance",
    "layer_geometry",
    "load_curvature",
    "load_index",
    "mean_influence",
    "monitored_bound",
    "normalized_loss",
    "pairwise_angle_distance",
    "randomization_test",
    "relative_similarity",
    "report",
    "retrain",
    "self_influence",
    "sharpness",
    "stiffness",
    "token_influence",
    "top_influences",
    "training_influence",
    "twin_runs",
    "use_backend",
    "zeta",
]
