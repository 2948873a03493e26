"""Formats and verifiers. Nothing here does I/O or reads a clock."""

VERSION = "0.1.0"  # The images hold the source alone, with no package's metadata.
