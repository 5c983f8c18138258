"""Everything that touches a model: attaching, hooking, tokenising, capturing and running."""
