"""The client's side of cover: the answer, out of its records."""

import re

from underseal_core.cover import coding
from underseal_core.errors import FormatError, Truncated

_FILLER = re.compile(rb"\0*+")
_WITH_DATA = (coding.DATA, coding.END, coding.ABORT)


class Unshaper:
    """Takes the answer out of its records, holding less than one. After `ended` comes filler."""

    def __init__(self) -> None:
        self.head: coding.Head | None = None
        self.ended = False
        self.aborted = False
        self._live = True
        self._pending = b""
        self._data: list[bytes] = []  # Not yet returned.

    def feed(self, content: bytes) -> bytes:
        """Return the data in `content`."""
        self._enter()
        content, self._pending = self._pending + content, b""
        offset = _skip_filler(content, 0)
        while (start := offset + coding.RECORD.size) <= len(content):
            record_type, length = coding.RECORD.unpack_from(content, offset)
            if start + length > len(content):
                break
            self._data.append(self._record(record_type, content[start : start + length]))
            offset = _skip_filler(content, start + length)
        self._pending = content[offset:]
        self._live = True
        data, self._data = self._data, []
        return b"".join(data)

    def salvage(self) -> bytes:
        """After a fault here or below, return the data before it, even of an unfinished record."""
        data, cut = self._data, self._pending
        self._live, self._data, self._pending = False, [], b""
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

    def _record(self, record_type: int, payload: bytes) -> bytes:
        if self.ended:
            raise FormatError("a covered answer goes on after its last record")
        if self.head is None:
            if record_type == coding.HEAD:
                self.head = coding.decode_head(payload)
                return b""
            if record_type != coding.ABORT or payload:
                raise FormatError("a covered answer does not start with its head")
        if record_type in (coding.END, coding.ABORT):
            self.ended, self.aborted = True, record_type == coding.ABORT
        elif record_type != coding.DATA:
            raise FormatError("a covered answer has a record of an unexpected type")
        return payload


def _skip_filler(content: bytes, offset: int) -> int:
    filler = _FILLER.match(content, offset)
    return filler.end() if filler else offset
