"""Draws results. Matplotlib is imported only when a plot is asked for."""
