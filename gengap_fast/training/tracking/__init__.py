"""Follows each training example through the training's own forward passes."""
