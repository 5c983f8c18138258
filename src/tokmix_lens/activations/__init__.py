"""Captured rows of the residual stream."""
