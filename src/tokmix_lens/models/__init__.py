"""A user's model: its host, our hooks on it, tokenising, batches and generation."""
