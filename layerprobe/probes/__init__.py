"""Probes: tensors in, tensors out."""
