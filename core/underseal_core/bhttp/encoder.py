"""Writes Binary HTTP. Nothing is truncated, so zero padding can follow any message."""

from underseal_core import varint
from underseal_core.bhttp import message
from underseal_core.bhttp.message import Fields, RequestHead, ResponseHead


def encode(head: RequestHead | ResponseHead, content: bytes = b"", trailers: Fields = ()) -> bytes:
    """Encodes a whole message in the known-length form."""
    return b"".join(parts(head, content, trailers=trailers))


def parts(
    head: RequestHead | ResponseHead, *content: bytes | memoryview, trailers: Fields = ()
) -> list[bytes | memoryview]:
    """Returns the pieces that `encode` joins, for a caller that has more to join to them."""
    start = _control_data(head, 0) + _prefixed(_field_lines(head.fields))
    end = _prefixed(_field_lines(trailers))
    return [start, varint.encode(sum(map(len, content))), *content, end]


def encode_head(head: RequestHead | ResponseHead) -> bytes:
    """Encodes the start of a message in the indeterminate-length form."""
    return _control_data(head, message.INDETERMINATE) + _field_lines(head.fields) + b"\0"


def encode_content(piece: bytes) -> bytes:
    # A length of zero would end the content.
    return _prefixed(piece) if piece else b""


def encode_end(trailers: Fields = ()) -> bytes:
    return b"\0" + _field_lines(trailers) + b"\0"


def _control_data(head: RequestHead | ResponseHead, form: int) -> bytes:
    if isinstance(head, ResponseHead):
        message.check_final_status(head.status)
        return varint.encode(form + message.RESPONSE) + varint.encode(head.status)
    message.check_control_data(head[:4])
    return varint.encode(form) + b"".join([_prefixed(part.encode()) for part in head[:4]])


def _field_lines(fields: Fields) -> bytes:
    lines: list[bytes] = []
    for field in fields:
        name, value = message.checked_field(*field)
        lines += _prefixed(name.encode()), _prefixed(value.encode("latin-1"))
    return b"".join(lines)


def _prefixed(data: bytes) -> bytes:
    return varint.encode(len(data)) + data
