"""Ports that are chosen before their servers start."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved() -> Iterator[int]:
    """Reserves a port, which nobody else is handed, yet a loopback server can take and leave.

    A port that is only looked up and closed may go to any other socket in the meantime.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        # It never listens. BSD shares a port only between the wildcard and a specific address.
        holder.bind(("", 0))
        yield holder.getsockname()[1]
