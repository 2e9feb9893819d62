"""Gradients in factored and dense form, and their products."""
