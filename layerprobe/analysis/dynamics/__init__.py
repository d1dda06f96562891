"""Surprisal, lenses and probes over the checkpoints of a training run."""
