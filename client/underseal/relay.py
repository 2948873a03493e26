"""The hop to the relay. Only sealed bytes come here, and nothing that it says is believed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import httpx

from underseal.runtime import Reply, Runtime
from underseal_core import bhttp, ohttp_media
from underseal_core.errors import RelayError, Timeout
from underseal_core.ohttp import ClientResponse

CONNECT_TIMEOUT = 10.0
# A live gateway sends filler, so this much silence means that the path is dead.
SILENCE_TIMEOUT = 60.0

_PROBLEM_LIMIT = 4096


class KeyRejected(RelayError):
    """The clear claim that the node does not hold the key. It may be forged."""


class NodeDown(RelayError):
    """The clear claim that the relay could not connect to the node. It may be forged."""


class Inner:
    """The response inside a sealed reply. Reading it to the end takes the final chunk."""

    def __init__(self, reply: Reply, opener: ClientResponse, limit: int) -> None:
        self._reply = reply
        self._opener = opener
        self._decoder = bhttp.ResponseDecoder(limit)
        self.close = reply.close
        self.done = False

    @property
    def head(self) -> bhttp.ResponseHead | None:
        return self._decoder.head

    async def read(self, deadline: float) -> bytes:
        """The content in the next piece from the relay, which may be none."""
        if time.monotonic() > deadline:
            raise Timeout("no answer came in time")
        with _typed():
            piece = await anext(self._reply.pieces, None)
        if piece is not None:
            return self._decoder.feed(self._opener.feed(piece))
        # Only the final chunk can tell Binary HTTP's valid truncation from a cut.
        content = self._decoder.feed(self._opener.finish())
        self._decoder.finish()
        self.done = True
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
        self._url = url.rstrip("/")
        self._runtime = runtime

    async def post(
        self, node: str, sealed: bytes, *, chunked: bool, timeout: float = SILENCE_TIMEOUT
    ) -> Reply:
        if chunked:
            headers = {"content-type": ohttp_media.CHUNKED_REQUEST, "incremental": "?1"}
            expected = ohttp_media.CHUNKED_RESPONSE
        else:
            headers, expected = {"content-type": ohttp_media.REQUEST}, ohttp_media.RESPONSE
        silence = min(timeout, SILENCE_TIMEOUT)
        timeouts = {"connect": CONNECT_TIMEOUT, "write": SILENCE_TIMEOUT, "read": silence}
        request = httpx.Request(
            "POST",
            _url(self._url, node),
            headers=headers,
            content=sealed,
            extensions={"timeout": timeouts},
        )
        with _typed():
            reply = await self._runtime.send(request)
        if reply.status == 200 and _media_type(reply) == expected:
            return reply
        try:
            raise await _clear_error(node, reply)
        finally:
            await reply.close()


@lru_cache(maxsize=1024)
def _url(relay: str, node: str) -> httpx.URL:
    return httpx.URL(f"{relay}/{node}")


def _media_type(reply: Reply) -> str:
    return str(reply.headers.get("content-type", "")).partition(";")[0].strip().lower()


async def _clear_error(node: str, reply: Reply) -> RelayError:
    """None of the body is shown: the relay must not get to speak to the user as the model."""
    kind, cause = RelayError, httpx.codes.get_reason_phrase(reply.status) or "an unknown status"
    if reply.status < 300:
        cause = "an answer that is not sealed"
    elif "connection_refused" in reply.headers.get("proxy-status", ""):
        kind, cause = NodeDown, "the node is down"
    elif _media_type(reply) == ohttp_media.PROBLEM:
        with _typed():
            problem = await anext(reply.pieces, b"")
        if ohttp_media.KEY_PROBLEM.encode() in problem[:_PROBLEM_LIMIT]:
            kind, cause = KeyRejected, "the node does not hold the key that was used"
    message = f"the relay answered {reply.status} for node {node}: {cause} (unauthenticated)"
    return kind(message, reply.status)


@contextmanager
def _typed() -> Iterator[None]:
    # httpx's messages can quote what the peer sent, so the cause is named by its kind.
    try:
        yield
    except httpx.TimeoutException as error:
        raise Timeout("the relay did not answer in time") from error
    except (httpx.ConnectError, httpx.ProxyError) as error:
        raise RelayError(f"cannot connect to the relay: {str(error)[:200]!a}") from error
    except httpx.TransportError as error:
        raise RelayError(
            f"the connection to the relay was cut before the answer was whole "
            f"({type(error).__name__}; unauthenticated)"
        ) from error
