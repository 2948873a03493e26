"""How a client asks for cover, and the records that it gets.

    content = HEAD DATA* (END | ABORT), or ABORT alone, with any number of zeros around records
    record  = u8 type | u16 length | payload

END and ABORT carry the last of the data, so that a client cannot hand the end of an answer to an
app without knowing that it is the end.
"""

import enum
import struct

from underseal_core.bhttp import Fields, message
from underseal_core.errors import FormatError, Refusal

_ANY_VERSION = "underseal-cover-"
CODING = f"{_ANY_VERSION}v1"

HEAD, DATA, END, ABORT = 1, 2, 3, 4
RECORD = struct.Struct("!BH")
MAX_PAYLOAD = 65535

_MAX_CONTENT_TYPE = 255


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
        raise Refusal(400, "unknown_cover", f"{CODING} must be stream or hold") from None


def encode_head(status: int, content_type: str) -> bytes:
    _check_head(status, content_type)
    payload = status.to_bytes(2) + content_type.encode("latin-1")
    return RECORD.pack(HEAD, len(payload)) + payload


def decode_head(payload: bytes) -> tuple[int, str]:
    if len(payload) < 2:
        raise FormatError("a covered answer has no status")
    status, content_type = int.from_bytes(payload[:2]), payload[2:].decode("latin-1")
    _check_head(status, content_type)
    return status, content_type


def _check_head(status: int, content_type: str) -> None:
    message.check_final_status(status)
    message.checked_field("content-type", content_type)
    if len(content_type) > _MAX_CONTENT_TYPE:
        raise FormatError(f"the content type is longer than {_MAX_CONTENT_TYPE} bytes")
