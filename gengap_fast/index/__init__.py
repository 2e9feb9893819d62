"""Stores compressed training gradients once, and answers influence questions from them."""
