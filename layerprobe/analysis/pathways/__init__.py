"""Question- and answer-anchored truthfulness."""
