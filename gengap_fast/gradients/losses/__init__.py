"""The scalar of each example that is differentiated."""
