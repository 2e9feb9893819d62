"""Users' data sets and labels, as examples that can be read a batch at a time."""
