"""Makes events out of the records that `encoder.py` writes."""

from binascii import hexlify

from underseal_core.cover import coding
from underseal_core.errors import FormatError, TooLarge


class Decoder:
    def __init__(self) -> None:
        self._envelope = b""
        self._stamp = b""
        self._texts = bytearray()
        self._copied = 0

    def decode(self, record_type: int, payload: bytes) -> bytes:
        """Return the data that a record stands for."""
        if record_type >= coding.SHORT_TEXT or record_type == coding.TEXT:
            self._texts += payload[: coding.MAX_TEXTS - len(self._texts)]
            stamped = self._envelope.replace(coding.STAMP_HOLE, self._stamp, 1)
            return stamped.replace(coding.TEXT_HOLE, payload, 2)
        if record_type == coding.DATA:
            return payload
        if record_type == coding.COPY:
            return self._copy(payload)
        if record_type >= coding.STAMP:
            self._stamp = hexlify(payload)[: record_type - coding.STAMP]
        elif record_type == coding.ENVELOPE:
            self._change_envelope(payload)
        else:
            raise FormatError("a covered answer has a record of an unexpected type")
        return b""

    def _change_envelope(self, payload: bytes) -> None:
        if len(payload) < coding.KEPT.size:
            raise FormatError("a covered answer's envelope is cut short")
        old, (start, end) = self._envelope, coding.KEPT.unpack_from(payload)
        if start + end > len(old):
            raise FormatError("a covered answer keeps more of an envelope than there is")
        self._envelope = old[:start] + payload[coding.KEPT.size :] + old[len(old) - end :]
        if len(self._envelope) > coding.MAX_ENVELOPE:
            raise TooLarge(f"a covered answer has an envelope over {coding.MAX_ENVELOPE} bytes")

    def _copy(self, payload: bytes) -> bytes:
        if len(payload) != coding.SPAN.size:
            raise FormatError("a covered answer's copy is not a start and a length")
        start, size = coding.SPAN.unpack(payload)
        if start + size > len(self._texts):
            raise FormatError("a covered answer copies text that has not come")
        self._copied += size
        if self._copied > coding.MAX_COPIES * len(self._texts):
            raise TooLarge(f"a covered answer copies its text over {coding.MAX_COPIES} times")
        return bytes(self._texts[start : start + size])
