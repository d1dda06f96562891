"""The studies, with their metrics, figures and reports."""
