"""Small transformers trained on scenes and speech, to see when they link the two."""
