"""QUIC variable-length integers (RFC 9000, section 16)."""

from underseal_core.errors import Truncated

MAX = 2**62 - 1

_ONE_BYTE = [bytes([value]) for value in range(64)]


def encode(value: int) -> bytes:
    if 0 <= value < 1 << 6:
        return _ONE_BYTE[value]
    if 0 <= value < 1 << 14:
        return (1 << 14 | value).to_bytes(2)
    if 0 <= value < 1 << 30:
        return (2 << 30 | value).to_bytes(4)
    return encode_wide(value)


def encode_wide(value: int) -> bytes:
    """Encodes in eight bytes, for a place whose size must not depend on the value."""
    if not 0 <= value <= MAX:
        raise ValueError("the value does not fit a variable-length integer")
    return (3 << 62 | value).to_bytes(8)


def decode(data: bytes, start: int = 0) -> tuple[int, int]:
    """Return the value and the offset after it. Forms longer than needed are valid."""
    try:
        first = data[start]
        if first < 0x40:
            return first, start + 1
        if first < 0x80:
            return (first & 0x3F) << 8 | data[start + 1], start + 2
    except IndexError:
        pass
    else:
        size = 1 << (first >> 6)
        end = start + size
        if end <= len(data):
            return int.from_bytes(data[start:end]) & (1 << 8 * size - 2) - 1, end
    raise Truncated("the message ends inside a number")
