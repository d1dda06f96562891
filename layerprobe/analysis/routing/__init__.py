"""Sampled expert routing in mixture-of-experts models."""
