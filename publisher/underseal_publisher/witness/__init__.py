"""A witness, which cosigns other people's logs."""
