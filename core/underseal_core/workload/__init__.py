"""Which software a verified machine runs."""
