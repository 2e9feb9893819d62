"""Runs a user's model, and leaves it as it was."""
