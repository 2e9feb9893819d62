"""Ground truth for influence: trains again with other weights, or differentiates the whole run."""
