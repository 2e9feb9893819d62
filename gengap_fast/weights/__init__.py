"""Modules, state dicts, tensors and arrays, as paired and named layers."""
