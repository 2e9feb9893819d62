"""Follows the examples through a forward pass, to see whether one could affect another."""
