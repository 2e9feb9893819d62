"""The driver of influence calls: from their arguments to something that computes scores."""
