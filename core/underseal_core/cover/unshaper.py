"""The client's side of cover: the answer, out of its records."""

import re

from underseal_core.cover import coding
from underseal_core.cover.decoder import Decoder
from underseal_core.errors import FormatError, TooLarge, Truncated

MAX_ANSWER = 2 << 30
MAX_CLOSING = 128 << 20  # What follows CLOSING is held until the last record.

_FILLER = re.compile(rb"\0*+")
_WITH_DATA = (coding.DATA, coding.END, coding.ABORT)


class Unshaper:
    """Takes the answer out of its records.

    `closing` says that the model has ended, and `ended` that only filler is left.
    """

    def __init__(self) -> None:
        self.head: coding.Head | None = None
        self.closing = False
        self.ended = False
        self.aborted = False
        self._live = True
        self._pending = b""
        self._data: list[bytes] = []  # Not yet returned.
        self._last = bytearray()  # What has followed CLOSING.
        self._room = MAX_ANSWER
        self._decoder = Decoder()

    def feed(self, content: bytes) -> bytes:
        """Return the data in `content`."""
        self._enter()
        content, self._pending = self._pending + content, b""
        offset = _skip_filler(content, 0)
        while offset < len(content):
            record_type, start = content[offset], offset + 1
            if record_type >= coding.SHORT_TEXT:
                length = record_type - coding.SHORT_TEXT
            elif record_type >= coding.STAMP:
                length = (record_type - coding.STAMP + 1) // 2
            else:
                start += 2
                length = int.from_bytes(content[offset + 1 : start])
            if start + length > len(content):
                break
            self._record(record_type, content[start : start + length])
            offset = _skip_filler(content, start + length)
        self._pending = content[offset:]
        self._live = True
        data, self._data = self._data, []
        return b"".join(data)

    def salvage(self) -> bytes:
        """After a fault here or below, return the data before it, even of an unfinished record."""
        data, cut = [*self._data, bytes(self._last)], self._pending
        self._live, self._data, self._last, self._pending = False, [], bytearray(), b""
        if self.head and not self.ended and cut and cut[0] in _WITH_DATA:
            data.append(cut[coding.RECORD.size :])
        return b"".join(data)

    def finish(self) -> None:
        """Raises unless the answer is whole. Call it when the Binary HTTP response has ended."""
        self._enter()
        if self.aborted:
            raise Truncated("the model server broke off before the answer was whole")
        if not self.ended or self._pending:
            raise Truncated("the covered answer ends early")

    def _enter(self) -> None:
        if not self._live:
            raise FormatError("the covered answer has already ended or failed")
        self._live = False

    def _record(self, record_type: int, payload: bytes) -> None:
        if self.ended:
            raise FormatError("a covered answer goes on after its last record")
        if self.head is None:
            if record_type == coding.HEAD:
                self.head = coding.decode_head(payload)
                return
            if record_type != coding.ABORT or payload:
                raise FormatError("a covered answer does not start with its head")
        if record_type in (coding.END, coding.ABORT):
            self.closing, self.ended, self.aborted = True, True, record_type == coding.ABORT
            self._data += bytes(self._last), payload
            self._last.clear()
        elif record_type == coding.CLOSING and not (self.closing or payload):
            self.closing = True
        else:
            self._keep(self._decoder.decode(record_type, payload))

    def _keep(self, data: bytes) -> None:
        self._room -= len(data)
        if self._room < 0:
            raise TooLarge(f"a covered answer is larger than {MAX_ANSWER >> 20} MiB")
        if not self.closing:
            self._data.append(data)
        elif len(self._last) + len(data) > MAX_CLOSING:
            raise TooLarge(f"a covered answer closes with over {MAX_CLOSING >> 20} MiB")
        else:
            self._last += data


def _skip_filler(content: bytes, offset: int) -> int:
    filler = _FILLER.match(content, offset)
    return filler.end() if filler else offset
