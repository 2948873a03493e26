"""One request from start to end: minimise, draw a verified node, seal, send, open.

`Client`, `AsyncClient` and the SDK factories all come through here.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from underseal._io.runtime import Runtime
from underseal._io.settings import Hop
from underseal._options import Options
from underseal._report import CheckResult, Report
from underseal._session.lag import Lag
from underseal._session.relay import Inner, KeyRejected, NodeDown, Relay
from underseal._session.response import Answer
from underseal._session.selection import Draw
from underseal._session.verification import EVER, NEVER, Nodes
from underseal._state import directory
from underseal_core import bhttp, cover, minimal
from underseal_core.errors import (
    ConfigError,
    Error,
    NetworkError,
    Refusal,
    RelayError,
    Timeout,
    TokenError,
    VerificationError,
)
from underseal_core.protocol.constants import MAX_STREAMED_ANSWER, MAX_WHOLE_ANSWER, STALE_KEY
from underseal_core.protocol.manifest import Manifest
from underseal_core.protocol.service import Service
from underseal_core.verify.node import VerifiedNode

if TYPE_CHECKING:
    from underseal._state.token_source import TokenSource

RESTART_WAIT = 5.0  # How long a node that is down gets to come back before its prompt fails.


class LocalAnswer(NamedTuple):
    """JSON that the client gives the app itself, with nothing sent."""

    status: int
    content: bytes


class _KeyDropped(NetworkError):
    pass


class Session:
    def __init__(self, service: Service, runtime: Callable[..., Runtime], options: Options) -> None:
        self._service = service
        self._options = options
        hop = Hop.to(service.relay, options)
        self._runtime = runtime(ssl_context=hop.tls, proxy=hop.core_proxy())
        self._relay = Relay(service.relay, self._runtime)
        self._nodes = Nodes(
            service, self._relay, self._runtime, options.get("allow_simulated", False)
        )
        self._draw = Draw(self._nodes, options.get("allow_shared_cache", False))
        self._tokens = token_source(service, options) if service.issuer else None

    async def request(
        self, method: str, target: str, fields: bhttp.Fields, body: bytes, timeout: float
    ) -> Answer | LocalAnswer:
        deadline = time.monotonic() + timeout
        try:
            call = minimal.parse(method, target, fields, body)
            if isinstance(call, minimal.Listing):
                releases = (await self.manifest(deadline)).releases
                models = {m.name: m for r in releases if r.expires > time.time() for m in r.models}
                return LocalAnswer(200, minimal.listing(call.path, models.values()))
            node = await self._draw.node(call.model, deadline)
            return await self._deliver(node, call, timeout, deadline)
        except Refusal as refusal:
            path = target.partition("?")[0]
            return LocalAnswer(refusal.status, minimal.error_body(path, refusal))

    async def manifest(self, deadline: float = NEVER) -> Manifest:
        return (await self._draw.node(None, deadline)).head.manifest

    async def report(self) -> tuple[Report, Error | None]:
        """Challenges every node. The error, if any, is what a prompt would now raise."""
        outcomes = await self._draw.survey()
        nodes, failure = tuple(outcome.report for outcome in outcomes), None
        try:
            self._draw.require(outcomes, None)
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
        if self._tokens:
            await self._runtime.call(self._tokens.close)

    async def _deliver(
        self, node: VerifiedNode, call: minimal.Call, timeout: float, deadline: float
    ) -> Answer:
        """The node is now fixed, or a relay could fail a prompt until it liked the draw."""
        try:
            return await self._send(node, call, timeout, deadline)
        except (KeyRejected, NodeDown, _KeyDropped) as error:
            refusal = error
        try:
            again = await self._with_new_keys(node, call.model, refusal, deadline)
            return await self._send(again, call, timeout, deadline)
        except BaseException as error:  # However it ends, the first copy is lost.
            self._draw.dropped(node)
            if isinstance(error, TokenError):  # That would tell the app that no prompt ran.
                raise refusal from error
            raise

    async def _send(
        self, node: VerifiedNode, call: minimal.Call, timeout: float, deadline: float
    ) -> Answer:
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
        lag, lost = Lag(len(sealed)), partial(self._lost, node)
        lag.wait()
        try:
            reply = await self._relay.post(node.name, sealed, deadline, chunked=True)
        except (KeyRejected, NodeDown):
            self._nodes.forget(node)
            raise
        except BaseException as error:
            # An app that gives up on a stalled prompt can be steered like one that is refused.
            if isinstance(error, Error) or lag.stalled:
                lost(error)
            raise
        lag.got(0)
        # Twice the answer's limit leaves room for filler.
        limit = 2 * (MAX_STREAMED_ANSWER if call.stream else MAX_WHOLE_ANSWER)
        answer = Answer(node, call.path, Inner(reply, opener, limit), lag, timeout, lost)
        await answer.start(deadline)
        if answer.refusal == STALE_KEY:
            await answer.close()
            self._nodes.forget(node)
            raise _KeyDropped(f"node {node.name} replaced its keys while the request travelled")
        # A relay can provoke most refusals, by padding, slowing or copying the request.
        if answer.refusal not in (None, "too_much_work"):
            self._draw.dropped(node)
        if answer.refusal in ("replayed", "token_spent"):
            await answer.close()
            raise RelayError(
                f"node {node.name} had seen this request or its token before ({answer.refusal}): "
                "the relay may have sent it twice, and the first copy may have run"
            )
        return answer

    def _lost(self, node: VerifiedNode, error: BaseException | None) -> None:
        self._draw.dropped(node)
        if not (isinstance(error, RelayError) and error.status == 429):
            self._nodes.forget(node)

    async def _with_new_keys(
        self, old: VerifiedNode, model: str, error: Error, deadline: float
    ) -> VerifiedNode:
        """The same node, if its evidence shows that what was sealed can no longer be opened."""
        failed_at, since = time.monotonic(), EVER
        while True:
            # At first, evidence that another request fetched meanwhile will do.
            outcome = await self._nodes.check(
                old.name, self._nodes.history.newest(), since, deadline
            )
            node = outcome.result
            if isinstance(node, NodeDown) and time.monotonic() < failed_at + RESTART_WAIT:
                await self._runtime.sleep(0.25)
            elif isinstance(node, Error):
                raise node
            elif not node.holds_keys_of(old) and self._draw.serves(node, model):
                return node
            elif outcome.began >= failed_at:
                raise error
            since = failed_at


def token_source(service: Service, options: Options) -> "TokenSource":
    from underseal._state.token_source import TokenSource  # Most services have no issuer.

    issuer = service.issuer
    if issuer is None:
        raise ConfigError("the service file names no token issuer")
    return TokenSource(
        issuer,
        options.get("api_key") or os.environ.get("UNDERSEAL_API_KEY"),
        directory.directory() / "tokens" / directory.name_of(service.log),
        lambda: Hop.to(issuer, options).client(),
    )
