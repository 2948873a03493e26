"""One request from start to end: minimise, draw a verified node, seal, send, open.

`Client`, `AsyncClient` and the SDK factories all come through here.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from underseal._io.blocking import complete
from underseal._io.runtime import Blocking, Runtime
from underseal._io.settings import ConnectionSettings
from underseal._options import Options
from underseal._report import CheckResult, Report
from underseal._session.floats import FloatAnswer
from underseal._session.relay import KeyRejected, NodeDown, Relay, SealedResponse
from underseal._session.response import NodeAnswer
from underseal._session.selection import Selector
from underseal._session.standing import Incident, Lag, Standing
from underseal._session.trust import trust_of
from underseal._session.verification import LONG_AGO, NO_DEADLINE, NodeCache
from underseal._state.history import History
from underseal._state.refill import Refill, RefillThread
from underseal._state.token_source import TokenSource
from underseal_core import bhttp, cover, minimal
from underseal_core.errors import (
    Error,
    NetworkError,
    Refusal,
    RelayError,
    Timeout,
    TokenError,
    VerificationError,
)
from underseal_core.protocol.constants import MAX_STREAMED_ANSWER, MAX_WHOLE_ANSWER, Code
from underseal_core.protocol.manifest import Manifest
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKeys
from underseal_core.verify.node import VerifiedNode

RESTART_WAIT = 5.0  # How long a node that is down gets to come back before its prompt fails.
_KEYS_WAIT = 15.0


class LocalAnswer(NamedTuple):
    """JSON that the client gives the app itself, with nothing sent."""

    status: int
    content: bytes


class _KeyDropped(NetworkError):
    """The node's sealed word that it replaced its keys, and did not run the request."""


class Session:
    def __init__(self, service: Service, runtime: Callable[..., Runtime], options: Options) -> None:
        self._service = service
        self._options = options
        self._runtime = runtime(**ConnectionSettings.to(service.relay, options)._asdict())
        self._relay = Relay(service.relay, self._runtime)
        self._nodes = NodeCache(service, self._relay, self._runtime, trust_of(options))
        self._standing = Standing(self._nodes)
        shared_cache = options.get("allow_shared_cache", False)
        self._selector = Selector(self._nodes, self._standing, shared_cache)
        self._tokens = TokenSource.of(service, options) if service.issuer else None
        self._refill = None
        if self._tokens and self._tokens.can_fill:
            self._refill = RefillThread(
                Refill(self._tokens, partial(_token_keys, service, options))
            )

    async def request(
        self, method: str, target: str, fields: bhttp.Fields, body: bytes, timeout: float
    ) -> NodeAnswer | FloatAnswer | LocalAnswer:
        deadline = time.monotonic() + timeout
        try:
            call = minimal.parse(method, target, fields, body)
            if isinstance(call, minimal.Listing):
                releases = (await self.manifest(deadline)).releases
                models = {m.name: m for r in releases if r.expires > time.time() for m in r.models}
                return LocalAnswer(200, minimal.listing(call.path, models.values()))
            node = await self._selector.node(call.model, deadline)
            answer = await self._deliver(node, call, timeout, deadline)
            return FloatAnswer(answer) if call.wants_floats and answer.status == 200 else answer
        except Refusal as refusal:
            return LocalAnswer(
                refusal.status, minimal.error_body(target.partition("?")[0], refusal)
            )

    async def manifest(self, deadline: float = NO_DEADLINE) -> Manifest:
        return (await self._selector.node(None, deadline)).head.manifest

    async def report(self) -> tuple[Report, Error | None]:
        """Challenges every node. The error, if any, is what a prompt would now raise."""
        attempts = await self._selector.survey()
        nodes, failure = tuple(attempt.report for attempt in attempts), None
        try:
            self._selector.require(attempts, None)
        except Error as error:
            failure = error
        if isinstance(failure, VerificationError):
            # Too few nodes is no fault of any one of them, but none may be used.
            short = CheckResult(failure.check, False, failure.detail)
            nodes = tuple(node.failing(short) if node.ok else node for node in nodes)
        ok = all(node.ok for node in nodes)
        return Report(ok, self._service.simulated is not None, nodes), failure

    async def close(self) -> None:
        await self._runtime.close()
        if self._refill:
            await self._runtime.call(self._refill.close)

    async def _deliver(
        self, node: VerifiedNode, call: minimal.Call, timeout: float, deadline: float
    ) -> NodeAnswer:
        """Sends, and resends once if the keys changed. Never elsewhere, or a relay could steer."""
        try:
            return await self._send(node, call, timeout, deadline)
        except (KeyRejected, NodeDown, _KeyDropped) as error:
            refusal = error
        try:
            again = await self._with_new_keys(node, call.model, refusal, deadline)
            return await self._send(again, call, timeout, deadline)
        except BaseException as error:  # However it ends, the first copy is lost.
            self._standing.record(node, Incident.RESEND_FAILED)
            if isinstance(error, TokenError):  # That would tell the app that no prompt ran.
                raise refusal from error
            raise

    async def _send(
        self, node: VerifiedNode, call: minimal.Call, timeout: float, deadline: float
    ) -> NodeAnswer:
        fields, body = call.minimal(node.models[call.model])
        hold = self._options.get("hold", False) or not call.stream
        fields = [*fields, cover.request_field(cover.Mode.HOLD if hold else cover.Mode.STREAM)]
        if keys := node.head.manifest.tokens:
            if self._tokens is None:
                raise TokenError("this service asks for tokens, but its file names no issuer")
            try:
                token = await self._runtime.call(partial(self._tokens.take, keys), deadline)
            except TimeoutError:
                raise Timeout("no token could be had in time") from None
            fields.append(("authorization", token))

        if time.monotonic() >= deadline:  # Sending would fail at once, and the node get the blame.
            raise Timeout("the time ran out in verifying the node or fetching a token")
        sealed, opener = node.seal("POST", call.path, fields, body)
        lag, record = Lag(len(sealed)), partial(self._standing.record, node)
        lag.wait()
        try:
            reply = await self._relay.post(node.name, sealed, deadline, chunked=True)
        except BaseException as error:
            if isinstance(error, Error) or lag.stalled:
                record(Incident.of(error))
            raise
        lag.got(0)
        # Twice the answer's limit leaves room for filler.
        limit = 2 * (MAX_STREAMED_ANSWER if call.stream else MAX_WHOLE_ANSWER)
        answer = NodeAnswer(
            node, call.path, SealedResponse(reply, opener, limit), lag, timeout, record
        )
        await answer.start(deadline)
        if answer.refusal == Code.STALE_KEY:
            await answer.close()
            record(Incident.NOT_RUN)
            raise _KeyDropped(f"node {node.name} replaced its keys while the request travelled")
        if answer.refusal not in (None, Code.TOO_MUCH_WORK):
            record(Incident.REFUSED)
        if answer.refusal in (Code.REPLAYED, Code.TOKEN_SPENT):
            await answer.close()
            raise RelayError(
                f"node {node.name} had seen this request or its token before ({answer.refusal}): "
                "the relay may have sent it twice, and the first copy may have run"
            )
        return answer

    async def _with_new_keys(
        self, old: VerifiedNode, model: str, error: Error, deadline: float
    ) -> VerifiedNode:
        """Verifies the node again, and returns it if it can no longer open what was sealed."""
        failed_at, since = time.monotonic(), LONG_AGO
        while True:
            # At first, evidence that another request fetched meanwhile will do.
            attempt = await self._nodes.check(
                old.name, self._nodes.history.newest(), since, deadline
            )
            node = attempt.result
            if isinstance(node, NodeDown) and time.monotonic() < failed_at + RESTART_WAIT:
                await self._runtime.sleep(0.25)
            elif isinstance(node, Error):
                raise node
            elif not node.holds_keys_of(old) and self._selector.serves(node, model):
                return node
            elif attempt.began >= failed_at:
                raise error
            since = failed_at


def _token_keys(service: Service, options: Options) -> TokenKeys | None:
    """Returns the stored manifest's token keys while it is fresh, or else verifies a node."""
    if (head := History(service.log).newest()) and time.time() <= head.expires:
        return head.manifest.tokens
    # A session of its own, since the app's may belong to an event loop.
    session = Session(replace(service, issuer=None), Blocking, options)
    try:
        return complete(session.manifest(time.monotonic() + _KEYS_WAIT)).tokens
    finally:
        complete(session.close())
