"""Keeps one node from taking all of a worker's room for requests.

Its host could post to it through the relay and never answer. Every client would then be told that
the relay is full.
"""

from aiohttp import web

from underseal_core.errors import Refusal
from underseal_net import server
from underseal_relay.metrics import Ending


class Shares:
    """A node may always have an even share, and beyond that no more than it leaves free."""

    def __init__(self, handler: server.Handler, nodes: int) -> None:
        self.nodes = nodes
        self._handler = handler
        self._held: dict[str, set[object]] = {}  # The connections being served, by path.

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        path, connection = request.raw_path, server.connection_of(request)
        held, listener = self._held.setdefault(path, set()), connection.listener
        if self._is_over(held, listener) and not listener.make_room(among=held):
            # A client then tries another node.
            raise Refusal(503, Ending.GATEWAY_UNREACHABLE.code, "this node has too many requests")
        held.add(connection)
        try:
            return await self._handler(request)
        finally:
            held.remove(connection)
            if not held:
                del self._held[path]

    def _is_over(self, held: set[object], listener: server.Listener) -> bool:
        room = listener.limits.requests
        most = max(room / max(self.nodes, 1), room - len(listener.active) + 1)
        # One that was just dropped to make room is still held.
        return len(held) >= most and len(held & listener.active) >= most
