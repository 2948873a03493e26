"""The hop to the relay. Only sealed bytes come here, and nothing that it says is believed."""

import time
from collections.abc import AsyncIterator, Iterator
from http.client import responses

import httpcore

from underseal._io.pool import Reply
from underseal._io.runtime import Runtime
from underseal._io.settings import socks_errors
from underseal_core import bhttp
from underseal_core.errors import FormatError, NetworkError, RelayError, Timeout
from underseal_core.ohttp import media
from underseal_core.ohttp.exchange import ClientResponse

CONNECT_TIMEOUT = 10.0
# A live gateway sends filler, so this much silence means that the path is dead.
SILENCE_TIMEOUT = 60.0

_EXTENSIONS = {
    "timeout": {"connect": CONNECT_TIMEOUT, "write": SILENCE_TIMEOUT, "read": SILENCE_TIMEOUT}
}
_FAILURES = (
    OSError,  # Timeouts, and the TLS errors that httpcore's async streams let through.
    httpcore.TimeoutException,
    httpcore.NetworkError,
    httpcore.ProtocolError,
    httpcore.ProxyError,
)
_WHOLE = [(b"content-type", media.REQUEST.encode())]
_CHUNKED = [(b"content-type", media.CHUNKED_REQUEST.encode()), (b"incremental", b"?1")]
_SLICE = 1 << 18


class KeyRejected(RelayError):
    """The clear claim that the node does not hold the key. It may be forged."""


class NodeDown(RelayError):
    """The clear claim that the node is down and did not get the request. It may be forged."""


class Inner:
    """The response inside a sealed reply. Reading it to the end takes the final chunk."""

    def __init__(self, reply: Reply, opener: ClientResponse, limit: int) -> None:
        self._reply = reply
        self._opener = opener
        self._decoder = bhttp.ResponseDecoder(limit)
        self._fault: FormatError | None = None
        self.close = reply.close
        self.done = False

    @property
    def head(self) -> bhttp.ResponseHead | None:
        return self._decoder.head

    async def read(self, deadline: float) -> bytes:
        """The content in the next piece from the relay, which may be none.

        What comes before a fault in that piece is returned, and the next call raises the fault.
        """
        if self._fault:
            raise self._fault
        piece = await _read(self._reply, deadline)
        try:
            plaintext = self._opener.feed(piece) if piece else self._opener.finish()
        except FormatError as fault:
            self._fault, plaintext = fault, self._opener.salvage()
        content = b""
        try:
            content = self._decoder.feed(plaintext)
            # Only the final chunk can tell Binary HTTP's valid truncation from a cut.
            if not (piece or self._fault):
                self._decoder.finish()
                self.done = True
        except FormatError as fault:
            self._fault, content = fault, content + self._decoder.salvage()
        return content

    async def read_all(self, deadline: float) -> tuple[bhttp.ResponseHead, bytes]:
        content = bytearray()
        try:
            while not self.done:
                content += await self.read(deadline)
        finally:
            await self.close()
        assert self.head is not None
        return self.head, bytes(content)


class Relay:
    def __init__(self, url: str, runtime: Runtime) -> None:
        self._url = httpcore.URL(url.rstrip("/") + "/")
        self._host = (b"host", url.split("/")[2].encode())
        self._runtime = runtime

    async def post(self, node: str, sealed: bytes, deadline: float, *, chunked: bool) -> Reply:
        base, length = self._url, (b"content-length", b"%d" % len(sealed))
        request = httpcore.Request(
            b"POST",
            httpcore.URL(
                scheme=base.scheme,
                host=base.host,
                port=base.port,
                target=base.target + node.encode(),
            ),
            headers=[self._host, *(_CHUNKED if chunked else _WHOLE), length],
            content=sealed if len(sealed) <= _SLICE else _Slices(sealed),
            extensions=_EXTENSIONS,
        )
        try:
            reply = await self._runtime.send(request, deadline)
        except _FAILURES as error:
            raise _explain(error) from None
        except socks_errors():
            raise RelayError("cannot connect to the relay: the SOCKS proxy failed") from None
        expected = media.CHUNKED_RESPONSE if chunked else media.RESPONSE
        if reply.status == 200 and _media_type(reply) == expected:
            return reply
        try:
            raise await _clear_error(node, reply, deadline)
        finally:
            await reply.close()


class _Slices:
    """httpcore copies what is left of a piece after each partial write."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._data), _SLICE):
            yield self._data[start : start + _SLICE]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


async def _read(reply: Reply, deadline: float) -> bytes:
    try:
        if time.monotonic() > deadline:  # A flood never has to be waited for.
            raise TimeoutError
        return await reply.read(deadline)
    except _FAILURES as error:
        raise _explain(error) from None


def _media_type(reply: Reply) -> str:
    return media.type_of(reply.headers.get(b"content-type", b"").decode("latin-1"))


async def _clear_error(node: str, reply: Reply, deadline: float) -> RelayError:
    """None of the body is shown: the relay must not get to speak to the user as the model."""
    kind, cause = RelayError, responses.get(reply.status, "an unknown status")
    if reply.status < 300:
        cause = "an answer that is not sealed"
    elif _media_type(reply) == media.PROBLEM:
        problem = b""
        while len(problem) < 4096 and (piece := await _read(reply, deadline)):
            problem += piece
        if media.KEY_PROBLEM.encode() in problem:
            kind, cause = KeyRejected, "the node does not hold the key that was used"
        elif b'"gateway_unreachable"' in problem or b'"draining"' in problem:
            kind, cause = NodeDown, "the node is down"
    message = f"the relay answered {reply.status} for node {node}: {cause} (unauthenticated)"
    return kind(message, reply.status)


def _explain(error: Exception) -> NetworkError:
    if isinstance(error, TimeoutError | httpcore.TimeoutException):
        return Timeout("no answer came through the relay in time")
    if isinstance(error, httpcore.ConnectError | httpcore.ProxyError):
        return RelayError(f"cannot connect to the relay: {str(error)[:200]!a}")
    # The other messages can quote what the relay sent.
    return RelayError(
        "the connection to the relay was cut before the answer was whole (unauthenticated)"
    )
