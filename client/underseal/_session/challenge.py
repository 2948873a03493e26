"""One challenge from end to end: the nonce, the evidence, the log's files and the checks."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

from underseal._session.relay import Relay, RelayDown, SealedResponse
from underseal._state.history import History, MissingTiles
from underseal._state.twins import TwinWatch, moment
from underseal_core.attestation.types import Quote
from underseal_core.dates import require_current
from underseal_core.errors import Check, FormatError, NetworkError, RelayError, VerificationError
from underseal_core.ohttp.exchange import ClientResponse
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.compression import inflate
from underseal_core.protocol.constants import ERROR_FIELD, LOG_PREFIX, MAX_EVIDENCE, Code
from underseal_core.protocol.evidence import Evidence
from underseal_core.protocol.manifest import MAX_ROSTER
from underseal_core.protocol.service import Service
from underseal_core.verify.log import Head
from underseal_core.verify.node import (
    Appraisal,
    Passed,
    VerifiedNode,
    admit,
    appraise,
    ask_for_roster,
)
from underseal_core.verify.trust import Trust
from underseal_core.verify.twins import Attested, Moment, Sighting

_MAX_TILE_ROUNDS = 8


class _Answer(NamedTuple):
    nonce: bytes
    evidence: Evidence
    parts: parcel.Parts
    sent: Moment
    received: Moment


class _Held(NamedTuple):
    """Of the last full answer that passed. It is never stored: a planted part would be a mark."""

    parts: parcel.Parts
    quote: Quote


class Challenger:
    """Challenges nodes. Threads share one, each through a relay with a runtime of its own."""

    def __init__(
        self, service: Service, history: History, trust: Trust, forget_all: Callable[[], None]
    ) -> None:
        self._service = service
        self._history = history
        self._trust = trust
        self._forget_all = forget_all
        self.twins = TwinWatch(service.log)
        self._held: _Held | None = None
        self._met: set[str] = set()

    async def verify(
        self, relay: Relay, name: str, passed: Passed, deadline: float
    ) -> VerifiedNode:
        """Returns the node if it passes every check, and raises otherwise."""
        # Only a node's first challenge is brief. Otherwise a host could plant a part with one user,
        # answer briefly from one twin alone, and send all who lack that part on to another.
        held = None if name in self._met else self._held
        found: dict[Check, str] = {}
        try:
            if held:
                with suppress(VerificationError):  # The fault may lie in what was filled in.
                    return await self._challenge(relay, name, held, found.__setitem__, deadline)
                found.clear()
            return await self._challenge(relay, name, None, found.__setitem__, deadline)
        except VerificationError as error:
            found.pop(error.check, None)  # Twins fail `key` after it has passed.
            raise
        finally:
            for check, detail in found.items():
                passed(check, detail)

    async def _challenge(
        self, relay: Relay, name: str, held: _Held | None, passed: Passed, deadline: float
    ) -> VerifiedNode:
        service, call = self._service, relay.runtime.call
        answer = await _ask(relay, name, held, deadline)
        now = int(time.time())
        appraisal = await call(
            lambda: appraise(answer.evidence, answer.nonce, service, now, passed, self._trust)
        )
        newest = await self._observe(relay, name, appraisal, now, deadline)
        passed("consistency", "the log extends, or is part of, the one that this client saw before")
        if newest.lacks_roster:
            newest = await self._with_roster(relay, name, appraisal, newest, now, deadline)
        node = await call(lambda: admit(name, appraisal, newest, service, now, passed))
        # Only now: a relay could show a run of other software on the same chip.
        sighting = _sighting(answer, appraisal, newest)
        await call(lambda: self.twins.observe(node.hardware_id, sighting))
        # The host can draw out the log's files until the evidence has expired.
        require_current("the evidence", 0, node.expires + 1, "freshness", int(time.time()))
        self._met.add(name)
        if held is None:
            self._held = _Held(answer.parts, answer.evidence.quote)
        return node

    async def _observe(
        self, relay: Relay, name: str, appraisal: Appraisal, now: int, deadline: float
    ) -> Head:
        head = appraisal.head
        tiles: dict[str, bytes] = {}
        for _ in range(_MAX_TILE_ROUNDS):
            try:
                return await relay.runtime.call(partial(self._history.observe, head, tiles))
            except MissingTiles as missing:
                paths = missing.paths
            known = self._history.newest()
            if known and known.size >= head.size:
                newer = known.helped_by(head)
            else:
                # It may revoke what is remembered here, even if its tiles never arrive.
                self._forget_all()
                newer = head.helped_by(known)
            if newer.lacks_roster:
                newer = await self._with_roster(relay, name, appraisal, newer, now, deadline)
                head = head.helped_by(newer)
            # Which tile is missing hints at who asks, so only a published release may read it.
            node = admit(name, appraisal, newer, self._service, now, lambda *_: None)
            for path in paths:
                tiles[path] = await _tile(relay, node, path, deadline)
        raise VerificationError("consistency", "the node's tiles do not complete the proof")

    async def _with_roster(
        self, relay: Relay, name: str, appraisal: Appraisal, head: Head, now: int, deadline: float
    ) -> Head:
        request = ask_for_roster(appraisal, head, self._service, now)
        compressed = await _fetch(relay, name, request, "the roster", deadline)

        def keep() -> Head:
            whole = head.with_roster(inflate(compressed, MAX_ROSTER, "the roster"))
            self._history.keep_roster(whole)
            return whole

        try:
            return await relay.runtime.call(keep)
        except FormatError as error:
            raise VerificationError("node", str(error)) from None


async def _ask(relay: Relay, name: str, held: _Held | None, deadline: float) -> _Answer:
    nonce = os.urandom(challenge.NONCE_SIZE)
    sealed, opener = challenge.seal(nonce, MAX_EVIDENCE, brief=held is not None)
    sent = moment()
    try:
        reply = await relay.post(name, sealed, deadline, chunked=False)
    except RelayError as error:
        if error.status != HTTPStatus.UPGRADE_REQUIRED:
            raise
        raise _other_protocol("a later protocol; upgrade this client") from None
    response = SealedResponse(reply, opener, MAX_EVIDENCE)
    try:
        data = await response.read_all(f"node {name}'s evidence", deadline)
    except NetworkError:
        if not response.head or (ERROR_FIELD, Code.NOT_A_CHALLENGE) not in response.head.fields:
            raise
        raise _other_protocol("protocol 1; its operator must upgrade the gateway") from None
    received = moment()
    try:
        evidence, parts = parcel.unpack(data, *held) if held else parcel.unpack(data, {})
    except FormatError as error:
        raise VerificationError("hardware", str(error)) from None
    return _Answer(nonce, evidence, parts, sent, received)


def _other_protocol(which: str) -> VerificationError:
    return VerificationError(
        "hardware",
        f"this client speaks protocol {challenge.VERSION}, and the node speaks {which} "
        "(unauthenticated)",
    )


async def _tile(relay: Relay, node: VerifiedNode, path: str, deadline: float) -> bytes:
    request = node.seal("GET", LOG_PREFIX + path, (), b"")
    try:
        return await _fetch(relay, node.name, request, "a tile of the log", deadline)
    except RelayDown:
        raise
    except (NetworkError, FormatError) as error:
        raise VerificationError("consistency", f"the proof is incomplete: {error}") from None


async def _fetch(
    relay: Relay, name: str, request: tuple[bytes, ClientResponse], what: str, deadline: float
) -> bytes:
    sealed, opener = request
    reply = await relay.post(name, sealed, deadline, chunked=True)
    return await SealedResponse(reply, opener, MAX_EVIDENCE).read_all(what, deadline)


def _sighting(answer: _Answer, appraisal: Appraisal, newest: Head) -> Sighting:
    statement, machine = appraisal.statement, appraisal.machine.hardware_id
    names = len({node.name for node in newest.roster if node.hardware_id == machine})
    attested = Attested(answer.evidence.statement, answer.evidence.quote.raw)
    return Sighting(
        statement.run, statement.age / 1000, answer.sent, answer.received, names, attested
    )
