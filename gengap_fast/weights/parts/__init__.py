"""Weights that are stored in parts, as under LoRA, weight norm or pruning."""
