"""The training loop of the experiments and of retraining, which works on copies of a model."""
