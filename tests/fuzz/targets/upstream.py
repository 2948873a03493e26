"""An upstream server's HTTP/1.1 answer, and the addresses that a proxy forwards."""

import asyncio

from fuzz.harness import Target, however_cut, loop
from underseal_net.upstream.connection import UpstreamConnection
from underseal_relay import addresses

target = Target()

ANSWERS = [
    b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nKeep-Alive: timeout=5, max=9\r\n"
    b"A: 1\r\nA: 2\r\n\r\nhi",
    b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    b"2;x=y\r\nhi\r\n0\r\nTrailer: t\r\n\r\n",
    b"HTTP/1.0 500 No\r\nConnection: close\r\n\r\nuntil the end",
    b"HTTP/1.1 204 No Content\r\n\r\n" * 2,
]


class Wire(asyncio.Transport):
    """Takes the place of a socket."""

    closed = False

    def abort(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def get_write_buffer_size(self):
        return 0

    def write(self, data):
        pass


async def exchange(pieces):
    connection, wire = UpstreamConnection(lambda connection, seconds: None, None, None), Wire()
    connection.connection_made(wire)
    waiting = asyncio.create_task(connection.exchange(b"request", None))
    await asyncio.sleep(0)
    for piece in pieces:
        if not wire.closed:
            connection.data_received(piece)
    connection.connection_lost(None)
    response = await waiting
    body = await response.read_all(1 << 16)
    assert 200 <= response.status <= 599
    assert not {"\r", "\n", "\0"} & set("".join([*response.headers, *response.headers.values()]))
    if "content-length" in response.headers and response.status not in (204, 304):
        assert len(body) == int(response.headers["content-length"])
    return response.status, response.headers, body


@target.parser(lambda: ANSWERS)
def answer(data):
    however_cut(lambda pieces: loop().run_until_complete(exchange(pieces)), data)


PROXIES = addresses.Proxies(["10.0.0.0/8", "fd00::/8"])


@target.parser(
    lambda: [b"192.0.2.1, 10.0.0.2:80\n[fd00::1]:443", b"::ffff:192.0.2.1, fd00::1%eth0"]
)
def forwarded_for(data):
    fields = data.decode(errors="surrogateescape").split("\n")
    proxy, stranger = addresses.pack("10.0.0.1"), addresses.pack("192.0.2.7")
    assert len(PROXIES.client(proxy, fields)) == 16
    assert PROXIES.client(stranger, fields) == stranger
    # What a client writes stands to the left of what the proxy adds, and must not count.
    assert PROXIES.client(proxy, [*fields, "192.0.2.7"]) == stranger
