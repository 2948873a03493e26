"""Private inference that a device can verify."""
