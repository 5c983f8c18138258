"""Readers of users' files: labelled texts, word pairs and corpora."""
