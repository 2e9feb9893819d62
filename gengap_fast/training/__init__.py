"""Following a training run."""
