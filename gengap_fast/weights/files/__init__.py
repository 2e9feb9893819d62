"""Reads checkpoint files and folders."""
