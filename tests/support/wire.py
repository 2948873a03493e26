"""Both ends of an HTTP connection under a test's control, byte by byte."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from urllib.parse import urlsplit

import h11
import trustme

from underseal_net import server


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


async def settled(measure):
    """The value of `measure` once it has stopped changing."""
    last = None
    while (now := measure()) != last or not now:
        last = now
        await asyncio.sleep(0.1)
    return now


class Identity:
    """A certificate for 127.0.0.1, under an authority of its own."""

    def __init__(self, **validity):
        authority = trustme.CA()
        # nginx matches names only, so it needs the address as the common name too.
        leaf = authority.issue_cert("127.0.0.1", common_name="127.0.0.1", **validity)
        self.authority = authority.cert_pem.bytes()
        self.certificate = leaf.cert_chain_pems[0].bytes()
        self.key = leaf.private_key_pem.bytes()
        self.der = ssl.PEM_cert_to_DER_cert(self.certificate.decode())
        self.server = server.tls_context(self.certificate, self.key, resumable=True)
        self.client = ssl.create_default_context(cadata=self.authority.decode())


def ending_in(days):
    now = datetime.now(UTC)
    return Identity(not_before=now - timedelta(400), not_after=now + timedelta(days))


@cache
def identity(name="first"):
    return Identity()


class End:
    """Writes raw bytes, and reads through h11, which shares no code with our parsers."""

    def __init__(self, reader, writer, role):
        self.reader, self.writer, self._role = reader, writer, role

    def send(self, data):
        if not self.writer.is_closing():
            self.writer.write(data)

    def close(self):
        self.writer.close()

    async def head(self):
        self._parser = h11.Connection(self._role)
        if self._role is h11.CLIENT:
            self._parser.send(h11.Request(method="GET", target="/", headers=[("host", "-")]))
        head = await self._event()
        self.fields = [(name.decode(), value.decode("latin-1")) for name, value in head.headers]
        self.headers = dict(self.fields)
        if self._role is h11.CLIENT:
            self.status = head.status_code
        else:
            self.line = f"{head.method.decode()} {head.target.decode()}"
        return self

    async def piece(self):
        """Nothing at the body's end. Raises `h11.RemoteProtocolError` if it was cut."""
        return bytes(getattr(await self._event(), "data", b""))

    async def body(self):
        pieces = []
        while piece := await self.piece():
            pieces.append(piece)
        return b"".join(pieces)

    async def message(self):
        await self.head()
        self.content = await self.body()
        return self

    async def closed(self):
        """Waits for the other end to close, and returns what it sent first."""
        with suppress(ConnectionError):
            return await self.reader.read()
        return b""

    async def _event(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.reader.read(1 << 20))
        return event


class Origin:
    def __init__(self):
        self.ends = []
        self._new = asyncio.Queue()

    def _connected(self, reader, writer):
        self.ends.append(End(reader, writer, h11.SERVER))
        self._new.put_nowait(self.ends[-1])

    async def accept(self):
        return await self._new.get()


@asynccontextmanager
async def origin(tls=None):
    """A server whose connections the test takes with `accept`."""
    peer = Origin()
    listener = await asyncio.start_server(peer._connected, "127.0.0.1", 0, ssl=tls)
    peer.url = f"{'https' if tls else 'http'}://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    try:
        yield peer
    finally:
        listener.close()
        for end in peer.ends:
            end.writer.transport.abort()


async def connect(url, data=b"", tls=None, source=None):
    parts = urlsplit(url)
    streams = await asyncio.open_connection(
        parts.hostname, parts.port, ssl=tls, local_addr=source and (source, 0)
    )
    end = End(*streams, h11.CLIENT)
    end.send(data)
    return end


async def ask(url, data, **options):
    end = await connect(url, data, **options)
    try:
        return await end.message()
    finally:
        end.close()


def message(line, *fields, body=None):
    """A head, with a length and a body if one is given."""
    if body is not None:
        fields = (*fields, f"Content-Length: {len(body)}")
    return "\r\n".join([line, *fields, "", ""]).encode("latin-1") + (body or b"")


def request(line, *fields, body=None):
    return message(f"{line} HTTP/1.1", "Host: test", *fields, body=body)


def answer(status, *fields, body=None):
    return message(f"HTTP/1.1 {status} Whatever", *fields, body=body)


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


CHUNKED = "Transfer-Encoding: chunked"
