"""The three ways in which a request's body is sent piece by piece."""

from collections.abc import AsyncIterable, AsyncIterator

from underseal_core.errors import FormatError

_SLICE = 1 << 20


async def slices(body: bytes) -> AsyncIterator[memoryview]:
    """Cuts a body up. Written at once, it would be copied whole into the transport's buffer."""
    view = memoryview(body)
    for start in range(0, len(view), _SLICE):
        yield view[start : start + _SLICE]


async def chunks(body: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    async for piece in body:
        if piece:  # An empty chunk would end the body.
            yield b"%x\r\n%b\r\n" % (len(piece), piece)
    yield b"0\r\n\r\n"


async def exactly(body: AsyncIterable[bytes], length: int) -> AsyncIterator[bytes]:
    async for piece in body:
        length -= len(piece)
        if length < 0:
            break
        yield piece
    if length:
        raise FormatError("the request's body does not have its stated length")
