"""Experiments that train copies of a model: twin runs and the randomization test."""
