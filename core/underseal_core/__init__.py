"""Formats and verifiers. Nothing here does I/O or reads a clock."""
