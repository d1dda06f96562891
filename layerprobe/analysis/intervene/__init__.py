"""Erasing and steering a concept, to see whether the model uses it."""
