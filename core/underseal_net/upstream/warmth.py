"""What spares a pool its handshakes: connections that are kept for long, and TLS resumption.

Both show a server which requests come from one process. So they are for a relay, whose pools all
its clients share, and never for a device.
"""

import ssl
import time
from typing import Any

from underseal_net.upstream.connection import UpstreamConnection

KEEP_TIME = 300.0  # At most, and only half of what the server's `Keep-Alive` field promises.
RESUME_TIME = 3600.0  # Resuming checks no certificate, so a full handshake is due this often.


class Spares:
    """The idle connections of several pools. Past `limit`, the longest idle one is dropped."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._idle: dict[UpstreamConnection, None] = {}

    def add(self, connection: UpstreamConnection) -> None:
        self._idle[connection] = None
        if len(self._idle) > self._limit:
            oldest = next(iter(self._idle))
            del self._idle[oldest]
            oldest.drop()

    def remove(self, connection: UpstreamConnection) -> None:
        self._idle.pop(connection, None)


class Resuming(ssl.SSLContext):
    """Stands in for a context, and offers one session. Event loops have no argument for that."""

    def __new__(cls, context: ssl.SSLContext, session: ssl.SSLSession) -> "Resuming":
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, context: ssl.SSLContext, session: ssl.SSLSession) -> None:
        self._context = context
        self._session = session
        self._until = time.monotonic() + RESUME_TIME

    def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
        options["session"] = self._session if time.monotonic() < self._until else None
        return self._context.wrap_bio(*arguments, **options)
