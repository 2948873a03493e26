"""Builds the container images, bit for bit the same anywhere. See docs/images.md."""
