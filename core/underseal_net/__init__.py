"""The I/O that more than one component needs."""
