"""A hook and the tokens that it acts on. Nothing here knows a model library."""
