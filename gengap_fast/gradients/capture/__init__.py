"""From a batch to each of its examples' gradients."""
