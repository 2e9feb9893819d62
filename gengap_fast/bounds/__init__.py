"""Stability and generalization bounds. Each returns a `Bound`."""

from gengap_fast.bounds.classical import spectral_margin_bound, vc_bound, vc_dimension
from gengap_fast.bounds.constants import NetworkConstants, layer_tau, network_constants
from gengap_fast.bounds.elastic import (
    SensitivityBounds,
    locally_elastic_bound,
    locally_elastic_sgd_stability,
    sensitivity_bounds,
)
from gengap_fast.bounds.generalization import (
    average_stability_bound,
    best_alpha_bound,
    uniform_stability_bound,
)
from gengap_fast.bounds.pac_bayes import pac_bayes_bound
from gengap_fast.bounds.result import Bound
from gengap_fast.bounds.stability import (
    convex_stability,
    euclidean_convex_stability,
    nonsmooth_stability,
    smooth_stability,
)

__all__ = [
    "Bound",
    "NetworkConstants",
    "SensitivityBounds",
    "average_stability_bound",
    "best_alpha_bound",
    "convex_stability",
    "euclidean_convex_stability",
    "layer_tau",
    "locally_elastic_bound",
    "locally_elastic_sgd_stability",
    "network_constants",
    "nonsmooth_stability",
    "pac_bayes_bound",
    "sensitivity_bounds",
    "smooth_stability",
    "spectral_margin_bound",
    "uniform_stability_bound",
    "vc_bound",
    "vc_dimension",
]
