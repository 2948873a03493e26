"""Asks nodes, through the relay, what they run and how much of the log they have seen.

A relay can rewrite an answer to a challenge. So those can only stop a command or inform its user,
and what they hold of the log counts by the log's own signature. Only `ends_with` is a node's word.
"""

import asyncio
import os
import random
import ssl
import time
from collections.abc import Sequence
from contextlib import aclosing, suppress
from functools import cache
from typing import NamedTuple

import httpx

from underseal_core import bhttp
from underseal_core.attestation import quote
from underseal_core.attestation.machine import Machine
from underseal_core.errors import Error, FormatError, NetworkError
from underseal_core.ohttp import keyconfig, media
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.compression import inflate
from underseal_core.protocol.constants import AUTHORITY, LOG_PREFIX, MAX_EVIDENCE
from underseal_core.protocol.evidence import Evidence, Statement, statement_binding
from underseal_core.protocol.manifest import Manifest
from underseal_core.protocol.service import Service
from underseal_core.schema import from_json
from underseal_core.tlog.tiles import MAX_BUNDLE
from underseal_core.workload import kind_of
from underseal_net.fetch import Fetcher
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.log import LogReader

MOST_ASKED = 24  # Within a relay's burst for one address.
TIMEOUT = 5.0  # Seconds. A revocation waits for this.


class Running(NamedTuple):
    url: str
    evidence: Evidence
    statement: Statement
    machine: Machine
    backends: frozenset[str]


async def survey(service: Service, manifest: Manifest, most: int) -> dict[str, Running | None]:
    """Challenges up to `most` of the nodes, drawn at random. One that is silent gives None."""
    names = [node.name for node in manifest.nodes] or list(service.nodes)
    names = sorted(random.sample(names, min(most, len(names))))
    if not names:
        return {}
    async with aclosing(HttpxFetcher(_roots())) as fetcher:
        found = await asyncio.gather(*(_ask(fetcher, service.relays, name) for name in names))
    return dict(zip(names, found, strict=True))


class NodeReader(LogReader):
    """Reads a node's copy of the log: the last bundle of entries, and the last two rosters."""

    def __init__(self, node: Running) -> None:
        super().__init__(node.url, HttpxFetcher(_roots()))
        self._keys = node.statement.keys

    async def exchange(self, path: str, limit: int, body: bytes | None = None) -> tuple[int, bytes]:
        for key in keyconfig.decode_list(self._keys)[:1]:
            request = ClientRequest(key, chunked=False)
            head = bhttp.RequestHead("GET", "https", AUTHORITY, LOG_PREFIX + path, ())
            sealed = request.seal(bhttp.encode(head, b""), final=True), request.response()
            status, content = await _post(self._fetcher, self._url, *sealed)
            return status, inflate(content, limit, path) if status == 200 else b""
        raise FormatError("the node offers no key")


async def ends_with(
    service: Service, manifest: Manifest, name: str, node: Running, path: str, bundle: bytes
) -> bool:
    """Whether a listed node says, under its attested key, that its log ends with this bundle.

    No quote binds the checkpoint in its evidence. But a gateway serves no bundle but its last.
    """
    evidence = node.evidence
    with suppress(Error):
        machine = quote.verify(
            evidence.quote, service.hardware, service.simulated, int(time.time())
        )
        if statement_binding(evidence.statement) != machine.report_data[:32]:
            return False
        if (name, machine.hardware_id) not in ((n.name, n.hardware_id) for n in manifest.nodes):
            return False
        for release in manifest.releases:
            if kind_of(release).matches(machine, release, evidence.boot):
                kind_of(release).accept(machine, release, evidence.boot)
                async with NodeReader(node) as reader:
                    return await reader.get(path, MAX_BUNDLE) == bundle
    return False


@cache
def _roots() -> ssl.SSLContext:
    """The authorities that a client on this machine would trust for the relay."""
    return httpx.create_ssl_context()


async def _ask(fetcher: Fetcher, relays: Sequence[str], name: str) -> Running | None:
    for relay in relays:
        url = f"{relay.rstrip('/')}/{name}"
        with suppress(Error):
            sealed = challenge.seal(os.urandom(challenge.NONCE_SIZE), MAX_EVIDENCE)
            evidence, _ = parcel.unpack((await _post(fetcher, url, *sealed))[1], {})
            backends = (each.boot_quote.raw for each in evidence.backends.values())
            return Running(
                url,
                evidence,
                from_json(evidence.statement, Statement, "the statement"),
                quote.claimed(evidence.quote.raw),
                frozenset(quote.parse(raw).hardware_id for raw in backends),
            )
    return None


async def _post(
    fetcher: Fetcher, url: str, sealed: bytes, opener: ClientResponse
) -> tuple[int, bytes]:
    fields = [("content-type", media.REQUEST)]
    answer = await fetcher.fetch(
        url, limit=2 * MAX_EVIDENCE, seconds=TIMEOUT, headers=fields, body=sealed
    )
    if answer.status != 200:
        raise NetworkError(f"{url} answered {answer.status}")
    decoder = bhttp.ResponseDecoder(MAX_EVIDENCE)
    content = decoder.feed(opener.feed(answer.body) + opener.finish())
    decoder.finish()
    assert decoder.head is not None
    return decoder.head.status, content
