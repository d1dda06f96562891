"""A saved probe, put to use on new texts."""
