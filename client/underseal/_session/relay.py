"""Posts to a relay. Only sealed bytes come here, and nothing that it says is believed.

A failure is either the relay's as a whole, or counts as one node's. The relay can make it look like
either, and gains by neither: the first keeps the draw, and the second is paid for.
"""

import secrets
import ssl
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from http.client import responses
from typing import NamedTuple, TypeVar

import httpcore

from underseal._io.connection import Headers, Request
from underseal._io.pool import FAILURES, TIMEOUTS, HttpReply
from underseal._io.problem import Problem, problem_in
from underseal._io.runtime import Runtime
from underseal_core import bhttp
from underseal_core.errors import Error, FormatError, NetworkError, RelayError, Timeout
from underseal_core.ohttp import media
from underseal_core.ohttp.exchange import ClientResponse
from underseal_core.protocol.constants import ERROR_FIELD, Code

T = TypeVar("T")

CONNECT_TIMEOUT = 10.0
# A live gateway sends filler, so this much silence means that the path is dead.
SILENCE_TIMEOUT = 60.0
# Before an answer begins another node can be tried, so less will do. A slow link gets more.
HUNG, HUNG_AT_MOST = 3.0, 12.0
OUTAGE = 20.0  # How long a call waits for a relay that is not there.
SLOW_UPLINK = 16 << 10  # Bytes a second.

_WHOLE = [(b"content-type", media.REQUEST.encode())]
_CHUNKED = [(b"content-type", media.CHUNKED_REQUEST.encode()), (b"incremental", b"?1")]
_NEVER = float("inf")
_CANNOT = "cannot connect to the relay"


class KeyRejected(RelayError):
    """The clear claim that the node does not hold the key. It may be forged."""


class NodeDown(RelayError):
    """The node is down or stopping, and did not run the request. In the clear, it may be forged."""


class Silent(Timeout):
    """Nothing came from the node for too long, though the caller still has time."""


class RelayDown(RelayError):
    """A failure that is not about one node. `retry_after` is None unless the relay named a wait."""

    def __init__(
        self, message: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message, status)
        self.retry_after = retry_after


class Route(NamedTuple):
    url: str
    runtime: Runtime


class SealedResponse:
    """The response inside a sealed reply. Reading it to the end takes the final chunk."""

    def __init__(self, reply: HttpReply, opener: ClientResponse, limit: int) -> None:
        self._reply = reply
        self._opener = opener
        self._decoder = bhttp.ResponseDecoder(limit)
        self._fault: FormatError | None = None
        self.close = reply.close
        self.done = False
        self.unopened = 0  # Bytes that came since any last opened. Anyone could have made them.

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
        self.unopened = 0 if plaintext else self.unopened + len(piece)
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

    async def drain(self, deadline: float) -> bytes:
        """Returns all the content, whatever the status."""
        content = bytearray()
        try:
            while not self.done:
                content += await self.read(deadline)
        finally:
            await self.close()
        return bytes(content)

    async def read_all(self, what: str, deadline: float) -> bytes:
        content = await self.drain(deadline)
        assert self.head is not None
        if (ERROR_FIELD, Code.DRAINING) in self.head.fields:
            raise NodeDown(f"{what} did not come: the node is stopping", self.head.status)
        if self.head.status != 200:
            raise NetworkError(f"the request for {what} was refused with status {self.head.status}")
        return content


class Relay:
    """The service's relays, used one at a time in their order. One that fails is left."""

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self._current = 0
        self.down = False  # Whether the last post found no relay that works.
        self.runtime = routes[0].runtime  # For waiting, which any of them can do.
        self.background = self.runtime.background()  # Reads the filler that apps have left.
        self._learnt = {False: 0.0, True: 0.0}  # The silence to allow, by whether it is chunked.

    async def close(self) -> None:
        async with AsyncExitStack() as closing:
            for route in self._routes:
                closing.push_async_callback(route.runtime.close)
            await self.background.join()

    def patience(self, *, chunked: bool) -> float:
        """Returns the silence after which a node counts as hung.

        A host chooses how long its replies take, and can time the next wait. With more than a few
        steps, it could give each client a number.
        """
        learnt = self._learnt[chunked]
        return next((step for step in (HUNG, 2 * HUNG) if learnt <= step), HUNG_AT_MOST)

    async def patiently(
        self, attempt: Callable[[], Awaitable[T]], deadline: float, outage: float | None = None
    ) -> T:
        """Repeats `attempt` while the relay is down, or for as long as it asks us to wait."""
        pause, give_up, last = 0.1, _NEVER, None
        while True:
            try:
                return await attempt()
            except Timeout:
                if last is None or time.monotonic() < deadline:
                    raise
                raise last from None
            except RelayDown as error:
                now, last = time.monotonic(), error
                limit = now + (OUTAGE if outage is None else outage)
                give_up = min(give_up, limit) if error.retry_after is None else _NEVER
                # At random, or all who were turned away would come back together.
                wait = (error.retry_after or 0) + pause * (1 + secrets.randbelow(100) / 100)
                if now + wait >= min(deadline, give_up):
                    raise
            await self.runtime.sleep(wait)
            pause = min(2 * pause, 0.8)

    async def post(
        self, node: str, sealed: bytes, deadline: float, *, chunked: bool, only: bool = False
    ) -> HttpReply:
        """Returns a sealed reply. `only` waits out a silence, since no other node could serve."""
        errors: list[NetworkError] = []
        first, self.down = self._current, False
        for step in range(len(self._routes)):
            number = (first + step) % len(self._routes)
            try:
                reply = await self._post(number, node, sealed, deadline, chunked, only)
            except KeyRejected:
                raise
            except Silent as error:
                self._leave(number)
                if isinstance(blamed := await self._blame(number, error, deadline), Silent):
                    raise
                errors.append(blamed)
            except RelayError as error:
                errors.append(await self._blame(number, error, deadline))
            else:
                self._current = number
                return reply._replace(resent=True) if step else reply
        # A relay that works says more than one that does not, and a short wait more than none.
        worst = min(errors, key=_soonest)
        self.down = isinstance(worst, RelayDown)
        raise worst

    async def blame(self, error: Error, deadline: float) -> Error:
        """Returns the error of a reply that broke off, or `RelayDown` if the relay is gone too."""
        number = self._current
        if not isinstance(error, Silent | RelayError):
            return error
        self._leave(number)
        return await self._blame(number, error, deadline)

    def _leave(self, number: int) -> None:
        self._routes[number].runtime.expire_idle()
        self._current = (number + 1) % len(self._routes)

    async def _blame(self, number: int, error: NetworkError, deadline: float) -> NetworkError:
        """Asks the relay for nothing in particular, to see whether it answers at all."""
        if isinstance(error, RelayDown | NodeDown):
            return error
        began, status = time.monotonic(), getattr(error, "status", None)
        try:
            reply = await self._send(number, "", [], b"", min(deadline, began + 2 * HUNG))
            await reply.close()
        except RelayDown as down:
            return down
        except NetworkError:
            if began + HUNG > deadline and time.monotonic() >= deadline:
                return error
            return RelayDown("the relay does not answer", status)
        if reply.status == 429 or reply.status >= 500:
            return RelayDown(_answered(reply.status, "for every node"), reply.status)
        if isinstance(error, Silent) and time.monotonic() - began > HUNG / 2:
            return RelayDown("the link to the relay is too slow")
        return error

    async def _post(
        self, number: int, node: str, sealed: bytes, deadline: float, chunked: bool, only: bool
    ) -> HttpReply:
        headers = _CHUNKED if chunked else _WHOLE
        began, patience = time.monotonic(), self.patience(chunked=chunked)
        upload = len(sealed) // SLOW_UPLINK
        limit = deadline if only else min(deadline, began + patience + upload)
        try:
            reply = await self._send(number, node, headers, sealed, limit)
        except Timeout:
            if time.monotonic() >= deadline:
                raise
            self._learnt[chunked] = 2 * patience
            raise silent(node) from None
        expected = media.CHUNKED_RESPONSE if chunked else media.RESPONSE
        if reply.status == 200 and _media_type(reply) == expected:
            if (
                not upload
            ):  # A challenge's pace says what to expect of a prompt, but not the reverse.
                self._learnt[chunked] = self._learnt[True] = 3 * (time.monotonic() - began)
            return reply
        try:
            raise await _clear_error(node, reply, limit, chunked)
        except FAILURES:
            raise RelayError(_answered(reply.status, f"for node {node}"), reply.status) from None
        finally:
            await reply.close()

    async def _send(
        self, number: int, node: str, headers: Headers, body: bytes, deadline: float
    ) -> HttpReply:
        relay, runtime = self._routes[number]
        url = f"{relay.rstrip('/')}/{node}"
        request = Request(url, headers, body, CONNECT_TIMEOUT, SILENCE_TIMEOUT)
        try:
            return await runtime.send(request, deadline)
        except FAILURES as error:
            raise _explain(error) from None


def silent(node: str) -> Silent:
    return Silent(f"node {node} is silent, or the relay holds back its answer")


def _soonest(error: NetworkError) -> float:
    return (error.retry_after or 0) if isinstance(error, RelayDown) else -1


def _media_type(reply: HttpReply) -> str:
    return media.type_of(reply.headers.get(b"content-type", b"").decode("latin-1"))


def _answered(status: int, whom: str, cause: str | None = None) -> str:
    cause = cause or responses.get(status, "an unknown status")
    return f"the relay answered {status} {whom}: {cause} (unauthenticated)"


async def _clear_error(node: str, reply: HttpReply, deadline: float, chunked: bool) -> RelayError:
    """Makes the error for an unsealed answer. It quotes nothing, or the relay could pose in it."""
    status, problem = reply.status, Problem()
    if status >= 300 and _media_type(reply) == media.PROBLEM:
        problem = problem_in(await reply.read_past(4096, deadline))
    # A gateway's problem passes the relay unchanged, but only the relay's own has this field.
    full = problem.code == Code.OVERLOADED and b"proxy-status" in reply.headers
    if status == 429 or full:
        wait = whole_number(reply.headers.get(b"retry-after", b"").decode("latin-1"))
        return RelayDown(_answered(status, "to this device"), status, wait or 0)
    if status == 415:
        cause = f"it does not carry {media.CHUNKED_REQUEST if chunked else media.REQUEST}"
        return RelayDown(_answered(status, "to this device", cause), status, _NEVER)
    kind, cause = RelayError, "an answer that is not sealed" if status < 300 else ""
    if problem.type == media.KEY_PROBLEM:
        kind, cause = KeyRejected, "the node does not hold the key that was used"
    elif problem.code in (Code.GATEWAY_UNREACHABLE, Code.DRAINING):
        kind, cause = NodeDown, "the node is down"
    return kind(_answered(status, f"for node {node}", cause), status)


def whole_number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else None


def _explain(error: Exception) -> NetworkError:
    if isinstance(error, httpcore.ConnectError | httpcore.ProxyError):
        # Waiting mends neither a certificate nor a proxy's refusal.
        cause = error.args[0] if error.args else None
        lasting = isinstance(cause, ssl.SSLCertVerificationError | str)
        return RelayDown(f"{_CANNOT}: {str(error)[:200]!a}", None, _NEVER if lasting else None)
    if isinstance(error, TIMEOUTS):
        return Timeout("no answer came through the relay in time")
    # The other messages can quote what the relay sent.
    return RelayError(
        "the connection to the relay was cut before the answer was whole (unauthenticated)"
    )
