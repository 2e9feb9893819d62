"""From a model and data to per-example gradients, and on to tiles of their products."""
