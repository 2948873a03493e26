"""How a client asks for cover, and the records that it gets.

    content = HEAD data* (CLOSING data*)? (END | ABORT), or ABORT alone
    data    = DATA | ENVELOPE | STAMP | TEXT | COPY
    record  = u8 type | u16 length | payload, but for the short forms of STAMP and TEXT
    HEAD's payload = u16 status | u16 retry after | u8 length | code | content type

Any number of zeros can stand around records. The last of the data follows CLOSING, or is in END or
ABORT, so that a client cannot hand the end of an answer to an app without knowing that it is the
end.
"""

import enum
import re
import struct
from typing import NamedTuple

from underseal_core.bhttp import Fields, message
from underseal_core.errors import FormatError, Refusal

_ANY_VERSION = "underseal-cover-"
CODING = f"{_ANY_VERSION}v2"
_OUTDATED = f"{_ANY_VERSION}v1"

HEAD, DATA, END, ABORT, CLOSING, ENVELOPE, TEXT, COPY = range(1, 9)
STAMP, SHORT_TEXT = 0x40, 0x80  # The rest of such a type's byte counts digits, or bytes of text.
RECORD = struct.Struct("!BH")
MAX_PAYLOAD = 65535

KEPT = struct.Struct("!HH")  # In ENVELOPE: the bytes kept of the last one's start, and of its end.
SPAN = struct.Struct("!II")  # In COPY: a start and a length, in the texts so far.
TEXT_HOLE, STAMP_HOLE = b"\0", b"\1"  # JSON holds neither.

# These bound what records can expand to.
MAX_ENVELOPE = 512
MAX_TEXTS = 1 << 20  # COPY reaches only this far into the texts.
MAX_COPIES = 8  # All that is copied is at most this many times the texts that COPY reaches.

SEPARATORS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}

_HEAD_START = struct.Struct("!HHB")
_MAX_CONTENT_TYPE = 255
_is_code = re.compile(r"[a-z0-9_]{1,64}").fullmatch


class Head(NamedTuple):
    """The real head of an answer."""

    status: int
    content_type: str
    retry_after: int | None = None  # Seconds.
    code: str | None = None  # On the gateway's own errors.


class Mode(enum.StrEnum):
    STREAM = "stream"  # Data leaves as it comes, at a steady rate.
    HOLD = "hold"  # Data leaves when the answer is whole.


def request_field(mode: Mode) -> tuple[str, str]:
    return CODING, mode.value


def requested_mode(fields: Fields) -> Mode | None:
    # Another version's field gives no valid value, so it is refused too.
    values = [v if name == CODING else "" for name, v in fields if name.startswith(_ANY_VERSION)]
    if not values:
        return None
    try:
        return Mode(",".join(values))
    except ValueError:
        # To answer without cover would show what the client wanted hidden.
        reason = f"{CODING} must be stream or hold"
        if _OUTDATED in dict(fields):
            reason = "this service speaks protocol 2 and the client protocol 1; upgrade the client"
        raise Refusal(400, "unknown_cover", reason) from None


def record(record_type: int, payload: bytes = b"") -> bytes:
    return RECORD.pack(record_type, len(payload)) + payload


def data_records(data: bytes | memoryview) -> list[bytes | memoryview]:
    """Return the parts of DATA records that carry `data` as it is."""
    parts: list[bytes | memoryview] = []
    for start in range(0, len(data), MAX_PAYLOAD):
        payload = memoryview(data)[start : start + MAX_PAYLOAD]
        parts += RECORD.pack(DATA, len(payload)), payload
    return parts


def encode_head(head: Head) -> bytes:
    _check(head)
    code = (head.code or "").encode()
    start = _HEAD_START.pack(head.status, head.retry_after or 0, len(code))
    payload = start + code + head.content_type.encode("latin-1")
    return record(HEAD, payload)


def decode_head(payload: bytes) -> Head:
    if len(payload) < _HEAD_START.size:
        raise FormatError("a covered answer has no status")
    status, retry_after, length = _HEAD_START.unpack_from(payload)
    rest = payload[_HEAD_START.size :].decode("latin-1")
    if length > len(rest):
        raise FormatError("a covered answer's code is cut short")
    return _check(Head(status, rest[length:], retry_after or None, rest[:length] or None))


def _check(head: Head) -> Head:
    message.check_final_status(head.status)
    message.checked_field("content-type", head.content_type)
    if len(head.content_type) > _MAX_CONTENT_TYPE:
        raise FormatError(f"the content type is longer than {_MAX_CONTENT_TYPE} bytes")
    if head.code is not None and not _is_code(head.code):
        raise FormatError("a covered answer's code is not a short lower-case word")
    return head
