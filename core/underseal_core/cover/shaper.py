"""The gateway's side of cover: what leaves at each tick."""

import re
from collections.abc import Sequence

from underseal_core import bhttp
from underseal_core.cover import coding, padding
from underseal_core.cover.coding import Mode
from underseal_core.cover.encoder import Encoder
from underseal_core.cover.pace import FRAME, SECOND, Pace

_Bytes = bytes | bytearray | memoryview

_START = bhttp.encode_head(bhttp.ResponseHead(200, [("content-encoding", coding.CODING)]))
_END = bhttp.encode_end()
_MOST_FRAMING = 4 + len(_END)

# An app waits out the last ticks, so these classes are closer than those of sizes.
_TICKS = {Mode.HOLD: padding.Classes(1, 1, 6), Mode.STREAM: padding.Classes(8, 8, 8)}

# An app may stop reading at such an event, so it waits a few ticks for the end that should follow.
_find_finish = re.compile(rb'_reason": ?"').search
_FINISH_TICKS = 5


class Shaper:
    """Turns one answer into a Binary HTTP response that leaves a tick at a time.

    Until `finished`, seal what each `tick()` returns. Then send the empty final chunk.
    """

    def __init__(self, mode: Mode) -> None:
        self.finished = False
        self.pace = Pace()
        self._mode = mode
        self._begun = False
        self._last_type: int | None = None
        self._separator = b""
        self._encoder: Encoder | None = None
        self._data = b""  # Not yet in records.
        self._finish_waited = 0
        self._records = bytearray()
        self._ticks = 0

    def head(
        self,
        status: int,
        content_type: str,
        retry_after: int | None = None,
        code: str | None = None,
    ) -> None:
        if self._begun or self._last_type is not None:
            raise RuntimeError("an answer has one head, at its start")
        self._records += coding.encode_head(coding.Head(status, content_type, retry_after, code))
        self._begun = True
        if self._mode is Mode.STREAM and status == 200 and content_type in coding.SEPARATORS:
            self._separator = coding.SEPARATORS[content_type]
            self._encoder = Encoder(self._separator, self._records)

    def data(self, data: bytes) -> None:
        if not self._begun or self._last_type is not None:
            raise RuntimeError("data belongs between an answer's head and its end")
        self._data += data  # It comes once a tick, or once in all, so this seldom copies.

    def end(self, trailing: int = 0) -> None:
        """Marks the answer whole. Its last `trailing` bytes are closing events, with no token."""
        if not self._begun or self._last_type is not None:
            raise RuntimeError("an answer has one end, after its head")
        self._close(coding.END, trailing)

    def abort(self, trailing: int = 0) -> None:
        """Marks the answer broken off, unless it has ended. `trailing` is as in `end`."""
        if self._last_type is None:
            self._close(coding.ABORT, trailing)

    def tick(self) -> bytes:
        """Return the plaintext for this tick. In `hold`, most ticks have none."""
        if self.finished:
            raise RuntimeError("the answer has left")
        start = b"" if self._ticks else _START
        self._ticks += 1
        ended = self._last_type is not None
        closing = ended and self._ticks == _TICKS[self._mode].round_up(self._ticks)
        if self._mode is Mode.HOLD:
            if closing:
                return self._burst(start)
            return self._piece(start, FRAME, []) if self._ticks % SECOND == 1 else b""

        if self._data:
            waits = self._finish_waited < _FINISH_TICKS
            self._code(self._finish_at() if waits else len(self._data))
            self._finish_waited = self._finish_waited + 1 if self._data else 0
        waiting = len(start) + _MOST_FRAMING + len(self._records)
        size = FRAME * self.pace.frames(waiting, ended=ended, last_of_class=closing)
        self.finished = closing and waiting <= size
        room = size - len(start) - _length_size(size)
        piece = self._piece(start, size, [self._records[:room]])
        del self._records[:room]
        return piece

    def _close(self, last_type: int, trailing: int) -> None:
        self._last_type = last_type
        if self._mode is Mode.HOLD:
            return
        if self._begun:
            self._code(min(self._finish_at(), len(self._data) - trailing) if self._encoder else 0)
            self._records += coding.record(coding.CLOSING)
            self._code(len(self._data))
        self._records += coding.record(last_type)

    def _finish_at(self) -> int:
        """Where the first event that gives a reason for finishing starts, or else the end."""
        if not self._encoder or not (found := _find_finish(self._data)):
            return len(self._data)
        before = self._data.rfind(self._separator, 0, found.start())
        return 0 if before < 0 else before + len(self._separator)

    def _code(self, size: int) -> None:
        data, self._data = self._data[:size], self._data[size:]
        if self._encoder:
            self._encoder.encode(data)
        else:
            self._records += b"".join(coding.data_records(data))

    def _burst(self, start: bytes) -> bytes:
        """All of a held answer, uncoded, in its size class."""
        assert self._last_type is not None
        self.finished = True
        # The last record is the full one, so that a closing event is never split from END.
        data, self._data = memoryview(self._data), b""
        cut = max(len(data) - coding.MAX_PAYLOAD, 0)
        last = coding.RECORD.pack(self._last_type, len(data) - cut)
        parts = [memoryview(self._records), *coding.data_records(data[:cut]), last, data[cut:]]
        size = padding.size_class(len(start) + _MOST_FRAMING + sum(map(len, parts)))
        return self._piece(start, size, parts)

    def _piece(self, start: bytes, size: int, parts: Sequence[_Bytes]) -> bytes:
        """Return `size` bytes of Binary HTTP, with zeros after `parts`."""
        end, width = _END if self.finished else b"", _length_size(size)
        length = size - len(start) - width - len(end)
        prefix = (width // 2 << 8 * width - 2 | length).to_bytes(width)
        return b"".join([start, prefix, *parts, bytes(length - sum(map(len, parts))), end])


def _length_size(size: int) -> int:
    return 2 if size < 1 << 14 else 4
