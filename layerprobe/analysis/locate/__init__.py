"""A probe on each head or position of each layer."""
