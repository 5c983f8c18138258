"""Directions, and the edits that they make."""
