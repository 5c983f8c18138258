"""Sites, origins, the LM head and the file format: what every other package shares."""
