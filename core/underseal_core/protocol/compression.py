"""zlib (RFC 1950) for what is public: evidence and rosters. Never for a prompt."""

import zlib

from underseal_core.errors import FormatError, TooLarge


def inflate(data: bytes, limit: int, what: str) -> bytes:
    """Opens exactly one whole stream, and stops as soon as it passes `limit` bytes."""
    stream = zlib.decompressobj()
    try:
        plain = stream.decompress(data, limit + 1)
    except zlib.error:
        raise FormatError(f"{what} is not a zlib stream") from None
    if len(plain) > limit:
        raise TooLarge(f"{what} inflates to over {limit:,} bytes")
    if not stream.eof or stream.unused_data:
        raise FormatError(f"{what} is cut short, or goes on after its end")
    return plain
