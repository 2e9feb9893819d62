"""A model read as a chain of linear layers, which is what the bounds are about."""
