"""Reads Binary HTTP as it arrives.

The decoder is a chain of steps. A step reads one item at an offset, names the next step and
returns the new offset. If the item is incomplete it raises `Truncated` before changing anything,
and runs again when more has come. Content is passed on at once, so one item is all that is held.

    indicator ─▶ control data ─▶ section ─▶ content length ⇄ content ─▶ section ─▶ padding
                      ▲── after 1xx ──┘
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from underseal_core import varint
from underseal_core.bhttp import message
from underseal_core.bhttp.message import Fields, RequestHead, ResponseHead
from underseal_core.errors import FormatError, TooLarge, Truncated

# Both hold for a whole message: control data, informational responses, header and trailers.
MAX_HEAD = 65536
MAX_FIELDS = 256
MAX_PIECES = 1 << 17  # Of a request's content. A piece costs far more than a byte does.

Head = TypeVar("Head", RequestHead, ResponseHead)


class _Decoder(ABC, Generic[Head]):
    _KIND: ClassVar[int]

    def __init__(self, limit: int | None = None) -> None:
        """Starts a message with at most `limit` bytes of content. Padding is checked, not kept."""
        self.head: Head | None = None
        self.trailers: Fields = ()
        # A plain function, since a bound method would keep the message alive in a cycle.
        self._step: Callable[[Any, bytes, int], int] = _Decoder._indicator
        self._live = True
        self._may_end = False  # Sections that are missing from here on count as empty.
        self._known_length = False
        self._pending = b""
        self._content: list[bytes] = []
        self._fields: list[tuple[str, str]] = []
        self._left = 0  # Of the current piece of content, or known-length section.
        self._limit = limit
        self._content_room = varint.MAX if limit is None else limit
        self._head_room = MAX_HEAD
        self._field_room = MAX_FIELDS
        self._piece_room = varint.MAX

    def feed(self, data: bytes) -> bytes:
        """Return the content in `data`. The message is valid only after `finish`."""
        self._enter()
        data = self._pending + data
        offset, size = 0, len(data)
        try:
            while offset < size:
                offset = self._step(self, data, offset)
        except Truncated:
            pass
        self._pending = data[offset:]
        self._live = True
        return self.salvage()

    def salvage(self) -> bytes:
        """Return the content that a failed `feed` had read before its fault."""
        content = b"".join(self._content)
        self._content.clear()
        return content

    def finish(self) -> None:
        self._enter()
        if self._pending or not self._may_end:
            raise Truncated("the Binary HTTP message ends early")
        if self.head is None:
            self.head = self._make_head(())
            if self.head is None:
                raise Truncated("the response ends before its final status")

    @abstractmethod
    def _control_data(self, data: bytes, offset: int) -> int: ...

    @abstractmethod
    def _make_head(self, fields: Fields) -> Head | None:
        """Builds the message's head, or returns None for an informational response."""

    def _enter(self) -> None:
        if not self._live:
            raise FormatError("the Binary HTTP message has already ended or failed")
        self._live = False

    def _indicator(self, data: bytes, offset: int) -> int:
        indicator, offset = varint.decode(data, offset)
        if indicator & ~message.INDETERMINATE != self._KIND:
            raise FormatError("the Binary HTTP message has the wrong framing indicator")
        self._known_length = not indicator & message.INDETERMINATE
        self._step = type(self)._control_data
        return offset

    def _expect_section(self) -> None:
        self._step = _Decoder._section_length if self._known_length else _Decoder._field_line
        self._may_end = True

    def _section_length(self, data: bytes, offset: int) -> int:
        self._left, offset = varint.decode(data, offset)
        self._check_head_room(self._left)
        self._may_end = False
        self._step = _Decoder._field_line
        if not self._left:
            self._end_section()
        return offset

    def _field_line(self, data: bytes, start: int) -> int:
        name, offset = self._string(data, start, start)
        if not name and not self._known_length:
            self._end_section()
            return offset
        value, offset = self._string(data, offset, start)
        self._head_room -= offset - start
        self._field_room -= 1
        if self._field_room < 0:
            raise TooLarge(f"the message has more than {MAX_FIELDS} fields")
        self._fields.append(message.checked_field(name, value))
        self._may_end = False
        if self._known_length:
            self._left -= offset - start
            if self._left < 0:
                raise FormatError("a field line overruns its section")
            if not self._left:
                self._end_section()
        return offset

    def _end_section(self) -> None:
        fields = tuple(self._fields)
        self._fields.clear()
        if self.head is None:
            self.head = self._make_head(fields)
            self._step = _Decoder._content_length if self.head else type(self)._control_data
        else:
            self.trailers = fields
            self._step = _Decoder._padding
        self._may_end = self.head is not None

    def _content_length(self, data: bytes, offset: int) -> int:
        length, offset = varint.decode(data, offset)
        if not length:
            self._expect_section()
            return offset
        if length > self._content_room:
            raise TooLarge(f"the content is longer than {self._limit} bytes")
        if not self._piece_room:
            raise TooLarge(f"the content comes in more than {MAX_PIECES} pieces")
        self._piece_room -= 1
        self._content_room -= length
        self._left = length
        self._may_end = False
        self._step = _Decoder._piece
        return offset

    def _piece(self, data: bytes, offset: int) -> int:
        piece = data[offset : offset + self._left]
        self._content.append(piece)
        self._left -= len(piece)
        if not self._left:
            if self._known_length:
                self._expect_section()
            else:
                self._step = _Decoder._content_length
        return offset + len(piece)

    def _padding(self, data: bytes, offset: int) -> int:
        if not data.endswith(bytes(len(data) - offset)):
            raise FormatError("the Binary HTTP message is followed by something other than zeros")
        return len(data)

    def _string(self, data: bytes, offset: int, item_start: int) -> tuple[str, int]:
        length, offset = varint.decode(data, offset)
        end = offset + length
        if length:
            self._check_head_room(end - item_start)
        if end > len(data):
            raise Truncated
        return data[offset:end].decode("latin-1"), end

    def _check_head_room(self, size: int) -> None:
        if size > self._head_room:
            raise TooLarge(f"the message has more than {MAX_HEAD} bytes besides its content")


class RequestDecoder(_Decoder[RequestHead]):
    _KIND = 0

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._piece_room = MAX_PIECES

    def _control_data(self, data: bytes, start: int) -> int:
        method, offset = self._string(data, start, start)
        scheme, offset = self._string(data, offset, start)
        authority, offset = self._string(data, offset, start)
        path, offset = self._string(data, offset, start)
        self._control = (method, scheme, authority, path)
        message.check_control_data(self._control)
        self._head_room -= offset - start
        self._expect_section()
        return offset

    def _make_head(self, fields: Fields) -> RequestHead:
        return RequestHead(*self._control, fields)


class ResponseDecoder(_Decoder[ResponseHead]):
    """Decodes a response. Informational responses are read and dropped."""

    _KIND = message.RESPONSE

    def _control_data(self, data: bytes, start: int) -> int:
        self._status, offset = varint.decode(data, start)
        if not 100 <= self._status <= 199:
            message.check_final_status(self._status)
        self._check_head_room(offset - start)
        self._head_room -= offset - start
        self._expect_section()
        return offset

    def _make_head(self, fields: Fields) -> ResponseHead | None:
        return ResponseHead(self._status, fields) if self._status >= 200 else None
