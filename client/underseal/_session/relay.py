"""Posts to the relay. Only sealed bytes come here, and nothing that it says is believed."""

import time
from collections.abc import AsyncIterator, Iterator
from http.client import responses

import httpcore

from underseal._io.pool import FAILURES, TIMEOUTS, HttpReply
from underseal._io.problem import problem_in
from underseal._io.runtime import Runtime
from underseal._io.settings import socks_errors
from underseal_core import bhttp
from underseal_core.errors import FormatError, NetworkError, RelayError, Timeout
from underseal_core.ohttp import media
from underseal_core.ohttp.exchange import ClientResponse
from underseal_core.protocol.constants import Code

CONNECT_TIMEOUT = 10.0
# A live gateway sends filler, so this much silence means that the path is dead.
SILENCE_TIMEOUT = 60.0

_EXTENSIONS = {
    "timeout": {"connect": CONNECT_TIMEOUT, "write": SILENCE_TIMEOUT, "read": SILENCE_TIMEOUT}
}
_WHOLE = [(b"content-type", media.REQUEST.encode())]
_CHUNKED = [(b"content-type", media.CHUNKED_REQUEST.encode()), (b"incremental", b"?1")]
_SLICE = 1 << 18


class KeyRejected(RelayError):
    """The clear claim that the node does not hold the key. It may be forged."""


class NodeDown(RelayError):
    """The clear claim that the node is down and did not get the request. It may be forged."""


class SealedResponse:
    """The response inside a sealed reply. Reading it to the end takes the final chunk."""

    def __init__(self, reply: HttpReply, opener: ClientResponse, limit: int) -> None:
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
        """Returns the content in the next piece from the relay, which may be none.

        What comes before a fault in that piece is returned, and the next call raises the fault.
        """
        if self._fault:
            raise self._fault
        try:
            if time.monotonic() > deadline:  # A flood never has to be waited for.
                raise TimeoutError
            piece = await self._reply.read(deadline)
        except FAILURES as error:
            raise _explain(error) from None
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

    async def read_all(self, what: str, deadline: float) -> bytes:
        content = bytearray()
        try:
            while not self.done:
                content += await self.read(deadline)
        finally:
            await self.close()
        assert self.head is not None
        if self.head.status != 200:
            raise NetworkError(f"the request for {what} was refused with status {self.head.status}")
        return bytes(content)


class Relay:
    def __init__(self, url: str, runtime: Runtime) -> None:
        self._url = url.rstrip("/") + "/"
        self._host = (b"host", url.split("/")[2].encode())
        self.runtime = runtime

    async def post(self, node: str, sealed: bytes, deadline: float, *, chunked: bool) -> HttpReply:
        length = (b"content-length", b"%d" % len(sealed))
        request = httpcore.Request(
            b"POST",
            self._url + node,
            headers=[self._host, *(_CHUNKED if chunked else _WHOLE), length],
            content=sealed if len(sealed) <= _SLICE else _Slices(sealed),
            extensions=_EXTENSIONS,
        )
        try:
            reply = await self.runtime.send(request, deadline)
        except FAILURES as error:
            raise _explain(error) from None
        except socks_errors():
            raise RelayError("cannot connect to the relay: the SOCKS proxy failed") from None
        expected = media.CHUNKED_RESPONSE if chunked else media.RESPONSE
        if reply.status == 200 and _media_type(reply) == expected:
            return reply
        try:
            raise await _clear_error(node, reply, deadline)
        except FAILURES as error:
            raise _explain(error) from None
        finally:
            await reply.close()


class _Slices:
    """Gives a body in slices, as httpcore copies the rest of a piece after each partial write."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __iter__(self) -> Iterator[bytes]:
        for start in range(0, len(self._data), _SLICE):
            yield self._data[start : start + _SLICE]

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for piece in self:
            yield piece


def _media_type(reply: HttpReply) -> str:
    return media.type_of(reply.headers.get(b"content-type", b"").decode("latin-1"))


async def _clear_error(node: str, reply: HttpReply, deadline: float) -> RelayError:
    """Makes the error for an unsealed answer. It quotes nothing, or the relay could pose in it."""
    kind, cause = RelayError, responses.get(reply.status, "an unknown status")
    if reply.status < 300:
        cause = "an answer that is not sealed"
    elif _media_type(reply) == media.PROBLEM:
        problem = problem_in(await reply.read_past(4096, deadline))
        if problem.type == media.KEY_PROBLEM:
            kind, cause = KeyRejected, "the node does not hold the key that was used"
        elif problem.code in (Code.GATEWAY_UNREACHABLE, Code.DRAINING):
            kind, cause = NodeDown, "the node is down"
    message = f"the relay answered {reply.status} for node {node}: {cause} (unauthenticated)"
    return kind(message, reply.status)


def _explain(error: Exception) -> NetworkError:
    if isinstance(error, TIMEOUTS):
        return Timeout("no answer came through the relay in time")
    if isinstance(error, httpcore.ConnectError | httpcore.ProxyError):
        return RelayError(f"cannot connect to the relay: {str(error)[:200]!a}")
    # The other messages can quote what the relay sent.
    return RelayError(
        "the connection to the relay was cut before the answer was whole (unauthenticated)"
    )
