"""Writes a node's compose file, and decides whether one may be released."""
