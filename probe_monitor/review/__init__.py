"""Giving verdicts: by a model, by a function, or in a browser."""
