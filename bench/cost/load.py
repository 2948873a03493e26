"""Sends prepared requests to a server. Sealing comes before the clock runs, and opening after."""

import asyncio
import ssl
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import httpx
import uvloop

from cost import model
from cost.measure import cpu, require
from cost.model import Job
from underseal_core import bhttp, cover
from underseal_core.ohttp import hpke, keyconfig, media
from underseal_core.ohttp.exchange import ClientRequest, ClientResponse
from underseal_core.protocol.constants import AUTHORITY
from underseal_net.upstream.pool import Pool

JSON = "application/json"


class Request(NamedTuple):
    content_type: str
    body: bytes
    check: Callable[[int, bytes], None]  # Takes the answer's status and body.


class Cost(NamedTuple):
    """Seconds for each request."""

    cpu: float
    wall: float


@dataclass(frozen=True)
class Server:
    pid: int
    origin: str
    path: str
    tls: ssl.SSLContext | None = None

    def plain(self, job: Job, count: int, content_type: str = JSON) -> list[Request]:
        return [Request(content_type, job.body, job.check)] * count

    def sealed(
        self,
        job: Job,
        count: int,
        *,
        kem: int = hpke.X25519,
        mode: cover.Mode | None = None,
        tokens: Sequence[str] = (),
    ) -> list[Request]:
        """Each under a fresh ephemeral key, as replay protection demands."""
        listed = httpx.get(self.origin + self.path, verify=self.tls or True, trust_env=False)
        keys = keyconfig.decode_list(listed.content)
        key = next(key for key in keys if key.kem_id == kem)
        chunked = bool(job.events or mode)
        content_type = media.CHUNKED_REQUEST if chunked else media.REQUEST
        fields = [("content-type", JSON), *([cover.request_field(mode)] if mode else [])]
        requests = []
        for number in range(count):
            token = [("authorization", tokens[number])] if tokens else []
            head = bhttp.RequestHead("POST", "https", AUTHORITY, model.PATH, fields + token)
            request = ClientRequest(key, chunked=chunked)
            body = request.seal(bhttp.encode(head, job.body), final=True)
            check = partial(_open, job, request.response(), mode)
            requests.append(Request(content_type, body, check))
        return requests

    def serve(self, requests: Sequence[Request], connections: int) -> Cost:
        cpu_before, began = cpu(self.pid), time.monotonic()
        answers = uvloop.run(self._send(requests, connections))
        spent, took = cpu(self.pid) - cpu_before, time.monotonic() - began
        for request, status, pieces in answers:
            request.check(status, b"".join(pieces))
        return Cost(spent / len(answers), took / len(answers))

    async def _send(
        self, requests: Sequence[Request], connections: int
    ) -> list[tuple[Request, int, list[bytes]]]:
        pool, waiting, answers = Pool(self.origin, tls=self.tls), iter(requests), []

        async def connection() -> None:
            for request in waiting:
                fields = [("content-type", request.content_type)]
                with await pool.request("POST", self.path, fields, request.body) as response:
                    pieces = []
                    while piece := await response.read():
                        pieces.append(piece)
                    answers.append((request, response.status, pieces))

        try:
            async with asyncio.timeout(120):
                await asyncio.gather(*(connection() for _ in range(connections)))
        finally:
            pool.close()
        return answers


def _open(
    job: Job, opener: ClientResponse, mode: cover.Mode | None, status: int, sealed: bytes
) -> None:
    require(status == 200, f"the gateway answered {status} in the clear: {sealed[:200]!r}")
    decoder = bhttp.ResponseDecoder()
    content = decoder.feed(opener.feed(sealed) + opener.finish())
    decoder.finish()
    assert decoder.head is not None
    status = decoder.head.status
    if mode and status == 200:
        unshaper = cover.Unshaper()
        content = unshaper.feed(content)
        unshaper.finish()
        assert unshaper.head is not None
        status = unshaper.head[0]
    job.check(status, content)
