"""The HTML report on a model. Its drawing code, and so Matplotlib, is imported on use."""
