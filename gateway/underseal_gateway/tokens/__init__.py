"""Redeems Privacy Pass tokens, and remembers those that are spent."""
