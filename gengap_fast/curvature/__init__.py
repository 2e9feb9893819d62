"""Curvatures of the training loss, which influence scores are preconditioned with."""
