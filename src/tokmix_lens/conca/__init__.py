"""Concept Component Analysis: the dictionary, its training steps and its trainer."""
