"""The layer sweep: a probe at every layer, beside its controls."""
