"""Both papers' reproductions, and what only they need."""
