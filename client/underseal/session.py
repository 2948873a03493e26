"""One request from start to end: minimise, draw a verified node, seal, send, open.

`Client`, `AsyncClient` and the SDK factories all come through here.
"""

import os
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.request import getproxies, proxy_bypass

import httpx

from underseal import state
from underseal.answer import Answer
from underseal.draw import Draw
from underseal.nodes import EVER, Nodes
from underseal.options import Options
from underseal.relay import Inner, KeyRejected, NodeDown, Relay
from underseal.report import CheckResult, Report
from underseal.runtime import Runtime
from underseal_core import bhttp, cover, minimal
from underseal_core.errors import (
    ConfigError,
    Error,
    NetworkError,
    Refusal,
    RelayError,
    TokenError,
    VerificationError,
)
from underseal_core.manifest import Manifest
from underseal_core.protocol import MAX_STREAMED_ANSWER, MAX_WHOLE_ANSWER, STALE_KEY
from underseal_core.service import Service
from underseal_core.urls import host_of, is_loopback
from underseal_core.verifier import VerifiedNode

if TYPE_CHECKING:
    from underseal.tokens import TokenSource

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
        try:
            self._runtime = runtime(**_connection(service.relay, options))
        except (ValueError, ImportError, httpx.InvalidURL) as error:
            raise ConfigError(f"the proxy setting is unusable ({type(error).__name__})") from error
        self._relay = Relay(service.relay, self._runtime)
        self._nodes = Nodes(
            service, self._relay, self._runtime, options.get("allow_simulated", False)
        )
        self._draw = Draw(self._nodes, options.get("allow_shared_cache", False))
        self._tokens = token_source(service, options) if service.issuer else None

    async def request(
        self, method: str, target: str, fields: bhttp.Fields, body: bytes, timeout: float
    ) -> Answer | LocalAnswer:
        try:
            call = minimal.parse(method, target, fields, body)
            if call.model is None:
                releases = (await self.manifest()).releases
                models = {m.name: m for r in releases if r.expires > time.time() for m in r.models}
                return LocalAnswer(200, minimal.listing(call.path, models.values()))
            node = await self._draw.node(call.model)
            # From here on the node is fixed, or a relay could fail prompts until it liked one.
            try:
                return await self._send(node, call, timeout)
            except (KeyRejected, NodeDown, _KeyDropped) as error:
                node = await self._with_new_keys(node, call.model, error)
            return await self._send(node, call, timeout)
        except Refusal as refusal:
            path = target.partition("?")[0]
            return LocalAnswer(refusal.status, minimal.error_body(path, refusal))

    async def manifest(self) -> Manifest:
        return (await self._draw.node(None)).head.manifest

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

    async def _send(self, node: VerifiedNode, call: minimal.Call, timeout: float) -> Answer:
        assert call.model is not None
        fields, body = call.minimal(node.models[call.model])
        hold = self._options.get("hold", False) or not call.stream
        fields = [*fields, cover.request_field(cover.Mode.HOLD if hold else cover.Mode.STREAM)]
        if keys := node.head.manifest.tokens:
            if self._tokens is None:
                raise TokenError("this service asks for tokens, but its file names no issuer")
            token = await self._runtime.call(partial(self._tokens.take, keys))
            fields.append(("authorization", token))

        sealed, opener = node.seal("POST", call.path, fields, body)
        try:
            reply = await self._relay.post(node.name, sealed, chunked=True, timeout=timeout)
        except Error as error:
            self._failed(node, error)
            raise
        # Twice the answer's limit leaves room for filler.
        limit = 2 * (MAX_STREAMED_ANSWER if call.stream else MAX_WHOLE_ANSWER)
        answer = Answer(Inner(reply, opener, limit), timeout, partial(self._failed, node))
        await answer.start()
        self._draw.silent.discard(node.hardware_id)
        if answer.refusal == STALE_KEY:
            await answer.close()
            self._nodes.forget(node)
            raise _KeyDropped(f"node {node.name} replaced its keys while the request travelled")
        return answer

    def _failed(self, node: VerifiedNode, error: Error) -> None:
        self._draw.silent.add(node.hardware_id)
        if not (isinstance(error, RelayError) and error.status == 429):
            self._nodes.forget(node)

    async def _with_new_keys(self, old: VerifiedNode, model: str, error: Error) -> VerifiedNode:
        """The same node, if its evidence shows that what was sealed can no longer be opened."""
        failed_at, since = time.monotonic(), EVER
        while True:
            # At first, evidence that another request fetched meanwhile will do.
            outcome = await self._nodes.check(old.name, self._nodes.history.newest(), since)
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
    from underseal.tokens import TokenSource  # Most services have no issuer.

    issuer = service.issuer
    if issuer is None:
        raise ConfigError("the service file names no token issuer")
    return TokenSource(
        issuer,
        options.get("api_key") or os.environ.get("UNDERSEAL_API_KEY"),
        state.directory(),
        lambda: httpx.Client(transport=httpx.HTTPTransport(**_connection(issuer, options))),
    )


def _connection(url: str, options: Options) -> dict[str, Any]:
    """A proxy only ever carries this hop, which is sealed or holds no prompt."""
    host = host_of(url, "the address")
    proxy = options.get("proxy")
    if "proxy" not in options and not is_loopback(host) and not proxy_bypass(host):
        proxies = getproxies()
        proxy = proxies.get("https") or proxies.get("all")
    # Loading the trust store is slow, and plain loopback has no use for it.
    default = True if url.startswith("https:") else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=32)
    return {"verify": options.get("tls", default), "proxy": proxy, "limits": limits}
