"""A whole service on one machine, on simulated hardware."""
