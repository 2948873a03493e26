"""Reading a request's body within its limits of size and time."""

import asyncio

from aiohttp import HttpVersion11, web

from underseal_core.errors import Refusal
from underseal_net.server.aiohttp_hooks import CONTINUE, FRAMING_ERRORS, connection_of
from underseal_net.server.refusals import ServerCode


class Body:
    """Reads a request's body: a piece at a time, or all at once.

    It raises `Refusal`: 413 past `limit` bytes (at once, if the length says so), and 408 once the
    sender is slower than the server's `Limits` allow. Broken framing is a 400 if aiohttp reports
    it; its C parser just stops delivering, which ends in the 408.
    """

    def __init__(self, request: web.BaseRequest, limit: int) -> None:
        self._request = request
        self._content = request.content
        self._limit = limit
        self._lag = 0.0
        self._ahead = b""
        self.size = 0
        try:
            self.length = request.content_length
        except ValueError:  # Thousands of leading zeros.
            raise Refusal(400, ServerCode.BAD_REQUEST, "the body's length is malformed") from None
        self._check_size(self.length or 0)

    @property
    def done(self) -> bool:
        """Says whether it has ended and all of it was read."""
        return self._content.at_eof()

    def read_nowait(self) -> bytes:
        try:
            piece = self._content.read_nowait()
        except FRAMING_ERRORS:
            raise Refusal(400, ServerCode.BAD_REQUEST, "the body's framing is broken") from None
        return self._count(piece)

    async def read(self) -> bytes:
        """Waits for more, and returns all that has arrived, or nothing at the end."""
        while not (piece := self.read_nowait()) and not self.done:
            if piece := await self._wait():
                return self._count(piece)
        return piece

    async def read_all(self) -> bytes:
        body = bytearray()
        while piece := await self.read():
            body += piece
        return bytes(body)

    def starting_with(self, piece: bytes) -> "Body":
        """Returns an iterator over a piece that was already read, and then the rest."""
        self._ahead = piece
        return self

    def __aiter__(self) -> "Body":
        return self

    async def __anext__(self) -> bytes:
        piece, self._ahead = self._ahead, b""
        if piece := piece or await self.read():
            return piece
        raise StopAsyncIteration

    async def _wait(self) -> bytes:
        request = self._request
        connection = connection_of(request)
        if (transport := request.transport) is None:
            raise ConnectionResetError
        if not self.size and not connection.answering and _expects_continue(request):
            transport.write(CONTINUE)
        clock, limits = connection.listener.loop.time, connection.listener.limits
        start = clock()
        # A fast start does not buy a longer silence.
        since = start - max(self._lag - self.size / limits.body_rate, 0)
        connection.wait_since(since)
        try:
            async with asyncio.timeout_at(since + limits.body_time):
                return await self._content.readany()
        except TimeoutError:
            raise Refusal(408, ServerCode.REQUEST_TIMEOUT, "the body came too slowly") from None
        except FRAMING_ERRORS:
            return b""  # The next read reports it.
        finally:
            self._lag += clock() - start
            connection.stop_waiting()

    def _count(self, piece: bytes) -> bytes:
        self.size += len(piece)
        self._check_size(self.size)
        return piece

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            raise Refusal(
                413, ServerCode.TOO_LARGE, f"the body is larger than {self._limit:,} bytes"
            )


def _expects_continue(request: web.BaseRequest) -> bool:
    expect = request.headers.get("Expect", "")
    return expect.lower() == "100-continue" and request.version >= HttpVersion11
