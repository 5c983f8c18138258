"""A model and data in, an answer out."""
