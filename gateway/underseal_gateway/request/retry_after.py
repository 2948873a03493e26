"""Reads a model server's `Retry-After` (RFC 9110, section 10.2.3)."""

import calendar
import time
from email.utils import parsedate

# An exact wait would tell of other users' requests, or of the node's clock.
STEPS = (1, 2, 5, 10, 30, 60, 120, 300, 600)


def coarse(value: str) -> int | None:
    """Returns the wait in seconds, rounded up to a step, or None if the value is not valid."""
    try:
        if value.isascii() and value.isdigit():
            seconds = float(value)
        elif date := parsedate(value):
            seconds = calendar.timegm(date) - time.time()
        else:
            return None
    except (ValueError, OverflowError):
        return None
    return next((step for step in STEPS if step >= seconds), STEPS[-1])
