"""The only way that a server logs. A node's output is public, so it holds fixed words alone."""

import sys
from contextlib import suppress
from enum import StrEnum


class ServerEvent(StrEnum):
    INTERNAL_ERROR = "internal_error"
    CRASHED = "crashed"


def emit(event: StrEnum) -> None:
    """Logs one fixed word. Never call it per request, as a reader sees when a line appears."""
    if not isinstance(event, StrEnum):
        raise TypeError("an event must be a member of a StrEnum")
    # A log that has gone away must not take the server with it.
    with suppress(OSError, ValueError):
        sys.stderr.write(f"{event.value}\n")
        sys.stderr.flush()
