"""One request from start to end: minimise it, and deliver it to a verified node.

`Client`, `AsyncClient` and the SDK factories all come through here.
"""

import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from underseal._io.blocking import complete
from underseal._io.runtime import Blocking, Runtime
from underseal._io.settings import ConnectionSettings
from underseal._options import Options
from underseal._report import Report
from underseal._session import survey
from underseal._session.ahead import Ahead
from underseal._session.aliases import Aliases
from underseal._session.delivery import Delivery
from underseal._session.kept import KeptDraws
from underseal._session.leases import Leases
from underseal._session.memory import Memory
from underseal._session.relay import Relay, Route
from underseal._session.response import NodeAnswer
from underseal._session.rewritten import RewrittenAnswer
from underseal._session.roster import Roster, listed
from underseal._session.selection import Selection
from underseal._session.trust import trust_of
from underseal._session.verification import LONG_AGO, NodeCache, Verifier
from underseal._state.credit import StoredAccount
from underseal._state.history import History
from underseal._state.refill import Refill, RefillThread
from underseal._state.token_source import Supply, TokenSource
from underseal_core import bhttp, cover, minimal
from underseal_core.errors import Error, Refusal, Timeout, TokenError
from underseal_core.protocol.manifest import Manifest, Model
from underseal_core.protocol.service import Service
from underseal_core.protocol.token_keys import TokenKeys

_KEYS_WAIT = 15.0
_NO_ISSUER = "this service asks for tokens, but its file names no issuer"


class LocalAnswer(NamedTuple):
    """JSON that the client gives the app itself, with nothing sent."""

    status: int
    content: bytes


class Session:
    def __init__(self, service: Service, runtime: Callable[..., Runtime], options: Options) -> None:
        self._hold = options.get("hold", False)
        self._aliases = Aliases(options.get("model_aliases", ()))
        relays = [(url, ConnectionSettings.to(url, options)) for url in service.relays]
        self._relay = Relay([Route(url, runtime(**each._asdict())) for url, each in relays])
        cache = NodeCache(service, trust_of(options))
        self._verifier = Verifier(cache, self._relay)
        self._surveyor = Verifier(cache, self._relay, survey.OUTAGE)
        shared_cache = options.get("allow_shared_cache", False)
        self._roster = Roster(partial(StoredAccount, service.log), service.min_nodes, shared_cache)
        self._tokens = TokenSource.of(service, options) if service.issuer else None
        self._refill = None
        if self._tokens and self._tokens.can_fill:
            self._refill = RefillThread(
                Refill(self._tokens, partial(_token_keys, service, options))
            )
        self._kept = KeptDraws()
        self._memory = Memory()
        self._leases = Leases() if options.get("cache") else None
        self._ahead = Ahead(self._roster, cache, relays)
        weakref.finalize(self, self._ahead.abandon)  # It also runs when the program ends.

    async def request(
        self, method: str, target: str, fields: bhttp.Fields, body: bytes, timeout: float
    ) -> NodeAnswer | RewrittenAnswer | LocalAnswer:
        try:
            call = minimal.parse(method, target, fields, body)
            del body  # It can be large, and the call has what it needs of it.
            if isinstance(call, minimal.Listing):
                return LocalAnswer(200, minimal.listing(call.path, *await self._models(timeout)))
            if alias := self._aliases.of(call.model):
                call = call.renamed(alias)
            if call.path == "/api/show":
                models, _, _ = await self._models(timeout)
                return LocalAnswer(200, minimal.description(call.model, models))
            call, recorder = self._memory.recall(call)
            answer = await self._deliver(call, timeout)
        except Refusal as refusal:
            return LocalAnswer(refusal.status, minimal.error_body(target, refusal))
        answer.dropped = call.dropped
        rewrite = minimal.as_floats if call.wants_floats else recorder and recorder.feed
        if rewrite and answer.status == 200:
            return RewrittenAnswer(answer, rewrite, stream=call.stream)
        return answer

    async def manifest(self, timeout: float) -> Manifest:
        node = await survey.any_node(self._verifier, LONG_AGO, time.monotonic() + timeout)
        return node.head.manifest

    def on_offer(self) -> tuple[Manifest | None, list[Model]]:
        """Returns the newest manifest, and the models of the nodes now verified. It asks nobody."""
        cache = self._verifier.cache
        head = cache.history.newest()
        nodes = filter(None, (cache.valid(name, head) for name in sorted(cache.latest)))
        models = [m for n in nodes for m in n.models.values() if self._roster.serves(n, m.name)]
        return head.manifest if head else None, models

    async def supply(self, keys: TokenKeys, *, fetch: bool) -> Supply:
        if self._tokens is None:
            return Supply(0, TokenError(_NO_ISSUER))
        return await self._relay.runtime.call(partial(self._tokens.supply, keys, fetch=fetch))

    async def report(self, timeout: float) -> tuple[Report, Error | None]:
        """Challenges every node. The error, if any, is what a prompt would now raise."""
        deadline, asked = time.monotonic() + timeout, self._leases is not None
        return await survey.Survey(self._surveyor, deadline).report(cache=asked)

    async def close(self) -> None:
        self._memory.clear()
        self._ahead.stop()
        try:
            if self._leases:
                await self._leases.close(self._relay)
        finally:
            await self._relay.close()
        await self._relay.runtime.call(self._ahead.join)
        if self._refill:
            await self._relay.runtime.call(self._refill.close)

    async def _models(self, timeout: float) -> tuple[list[Model], set[str], list[str]]:
        """Returns the releases' models, the names of those that a node serves, and their images.

        First come those that a verified node has, and then those that the roster gives to a node.
        """
        cache, deadline = self._verifier.cache, time.monotonic() + timeout
        node = await survey.any_node(self._verifier, LONG_AGO, deadline)
        head = cache.history.newest() or node.head
        nodes = filter(None, [node, *(cache.valid(name, head) for name in list(cache.latest))])
        seen = {
            m for each in nodes for m in each.models.values() if self._roster.serves(each, m.name)
        }
        given = {name for each in listed(head) for name in each.models}
        releases = [release for release in head.manifest.releases if release.expires > time.time()]
        models = [model for release in reversed(releases) for model in release.models]
        models.sort(key=lambda model: (model not in seen, model.name not in given))
        served = given | {model.name for model in seen}
        return models, served, [image for release in releases for image in release.containers]

    async def _deliver(self, call: minimal.Call, timeout: float) -> NodeAnswer:
        deadline = time.monotonic() + timeout
        mode = cover.Mode.HOLD if self._hold or not call.stream else cover.Mode.STREAM
        token = partial(self._token, deadline)
        lease = self._leases.turn(call) if self._leases else None
        held = lease.node if lease else None
        kept = self._kept.take(call)
        selection = Selection(
            self._roster, self._verifier, call.model, deadline, held, self._leases, kept
        )
        delivery = Delivery(selection, self._verifier, call, mode, token, timeout, deadline, lease)
        try:
            return await delivery.answer(self._ahead.used)
        except BaseException:
            if delivery.kept:
                self._kept.put(call, delivery.kept)
            raise

    async def _token(self, deadline: float, keys: TokenKeys) -> str:
        if self._tokens is None:
            raise TokenError(_NO_ISSUER)
        take = partial(self._tokens.take, keys, deadline)
        try:
            return await self._relay.runtime.wait_for(take, deadline)
        except TimeoutError:
            raise Timeout("no token could be had in time") from None


def _token_keys(service: Service, options: Options) -> TokenKeys | None:
    """Returns the stored manifest's token keys while it is fresh, or else verifies a node."""
    if (head := History(service.log).newest()) and time.time() <= head.expires:
        return head.manifest.tokens
    # A session of its own, since the app's may belong to an event loop.
    session = Session(replace(service, issuer=None), Blocking, options)
    try:
        return complete(session.manifest(_KEYS_WAIT)).tokens
    finally:
        complete(session.close())
