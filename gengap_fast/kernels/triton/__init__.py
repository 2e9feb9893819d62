"""The Triton kernels. Importing this raises ImportError without Triton."""

from gengap_fast.kernels.triton.dense import dense_gram
from gengap_fast.kernels.triton.factored import factored_gram
from gengap_fast.kernels.triton.gradients import example_gradients
from gengap_fast.kernels.triton.launch import INTERPRETED
from gengap_fast.kernels.triton.moments import layer_moments
from gengap_fast.kernels.triton.scores import pair_scores
from gengap_fast.kernels.triton.signs import sign_scores
from gengap_fast.kernels.triton.sketches import sketch_gradients
from gengap_fast.kernels.triton.squares import squared_gradients

__all__ = [
    "INTERPRETED",
    "dense_gram",
    "example_gradients",
    "factored_gram",
    "layer_moments",
    "pair_scores",
    "sign_scores",
    "sketch_gradients",
    "squared_gradients",
]
