"""A host that runs a release several times on one chip, behind one address."""

import itertools
from collections.abc import Sequence

from aiohttp import web

from underseal_core.protocol import challenge
from underseal_core.protocol.constants import MAX_SEALED_REQUEST
from underseal_net import server
from underseal_net.upstream.pool import Pool

COPIES = 3


class TwinHost:
    """Deals challenges to the copies in turn, and so learns from a prompt's key who sent it."""

    def __init__(self, urls: Sequence[str]) -> None:
        self._pools = [Pool(url) for url in urls]
        for pool in self._pools:
            pool.close()  # It then keeps no connection that a stopping copy would wait for.
        self._turns = itertools.cycle(self._pools)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        content = await server.Body(request, MAX_SEALED_REQUEST).read_all()
        pools = [next(self._turns)] if content[:1] == bytes([challenge.KEY_ID]) else self._pools
        fields = [("content-type", request.content_type)]
        for pool in pools:
            with await pool.request(request.method, request.raw_path, fields, content) as answer:
                if answer.status == 400 and pool is not pools[-1]:
                    continue  # The key is another copy's.
                headers = {"content-type": answer.headers["content-type"]}
                response = web.StreamResponse(status=answer.status, headers=headers)
                await response.prepare(request)
                while piece := await answer.read():
                    await response.write(piece)
                break
        return response
