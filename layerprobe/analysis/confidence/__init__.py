"""Does the model know when it is wrong? See docs/confidence.md."""
