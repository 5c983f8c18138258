"""Labelled texts: reading them and splitting them."""
