"""Activation patching between clean and corrupted prompts."""
