"""How a client asks for cover, and the records that it gets.

    content = HEAD DATA* (END | ABORT), or ABORT alone, with any number of zeros around records
    record  = u8 type | u16 length | payload
    HEAD's payload = u16 status | u16 retry after | u8 length | code | content type

END and ABORT carry the last of the data, so that a client cannot hand the end of an answer to an
app without knowing that it is the end.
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

HEAD, DATA, END, ABORT = 1, 2, 3, 4
RECORD = struct.Struct("!BH")
MAX_PAYLOAD = 65535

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
    STREAM = "stream"  # Data leaves at the next tick.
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


def encode_head(head: Head) -> bytes:
    _check(head)
    code = (head.code or "").encode()
    start = _HEAD_START.pack(head.status, head.retry_after or 0, len(code))
    payload = start + code + head.content_type.encode("latin-1")
    return RECORD.pack(HEAD, len(payload)) + payload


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
