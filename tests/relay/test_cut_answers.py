"""A slow client gets all that the gateway sent before it broke off."""

import asyncio
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from support import wire
from support.loops import on_both_loops
from underseal_core.ohttp import media
from underseal_relay.config import RelayConfig
from underseal_relay.relay import running

SIZE = 40_000  # Too much for the client's socket, and too little to hold the relay back.


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@on_both_loops
async def test_what_the_relay_has_yet_to_send_survives_a_cut(version):
    loop, kind = asyncio.get_running_loop(), f"Content-Type: {media.CHUNKED_REQUEST}"
    async with (
        wire.origin() as origin,
        running(RelayConfig(version=1, listen="127.0.0.1:0", nodes={"a": origin.url})) as relay,
    ):
        with socket.socket() as client:
            client.setblocking(False)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            await loop.sock_connect(client, ("127.0.0.1", urlsplit(relay.url).port))
            client.send(wire.message(f"POST /a HTTP/{version}", "Host: a", kind, body=b"sealed"))
            gateway = await (await origin.accept()).message()
            gateway.send(wire.answer(200, f"Content-Type: {media.CHUNKED_RESPONSE}", wire.CHUNKED))
            gateway.send(wire.chunk(b"~" * SIZE))
            gateway.close()
            await asyncio.sleep(0.05)
            got, closed = b"", False
            with suppress(ConnectionResetError):
                while piece := await loop.sock_recv(client, SIZE):
                    got += piece
                closed = True
    assert got.count(b"~") == SIZE
    assert not got.endswith(wire.chunk(b""))
    assert closed == (version == "1.1")  # In HTTP/1.0, only a reset tells a cut from an end.
