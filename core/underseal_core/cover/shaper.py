"""The gateway's side of cover: what leaves at each tick."""

from underseal_core import bhttp, varint
from underseal_core.cover import coding
from underseal_core.cover.coding import Mode
from underseal_core.cover.padding import FLOOR, Classes
from underseal_core.ohttp.framing import MAX_CHUNK

TICK = 0.04  # Seconds.
FRAME = 1024  # Bytes of plaintext in a sealed chunk.

_START = bhttp.encode_head(bhttp.ResponseHead(200, [("content-encoding", coding.CODING)]))
_END = bhttp.encode_end()
_LENGTH_SIZE = len(varint.encode_wide(0))

_COUNTS = Classes(1, 1)
_STREAM_COUNTS = Classes(8, 8)  # A client waits out the last ticks, so the steps are small.

_RATES = (1, 4, 16, 64)  # Frames in a tick.
_MAX_STEADY_RATE = 16
_EPOCH = 32  # Ticks.
_MAX_TOP_UP = 256  # Frames in a tick, since rounding up an hour's total can take megabytes.


def _frames_for(size: int) -> int:
    # Every tick has room for the end, or the last one could need a frame more than the others.
    return -(-(_LENGTH_SIZE + size + len(_END)) // FRAME)


class _Pace:
    """Decides how many frames leave in each tick of a stream.

    A tick gets the lowest rate that holds its data, but no less than the steady rate. That rises
    by one step whenever it falls short, so that a stream on the edge of two rates does not show
    which of its ticks were the fuller ones. It falls only at the end of an epoch, to the most
    that the epoch needed. One burst therefore buys little filler, and not for long.
    """

    def __init__(self) -> None:
        self._steady = 1
        self._peak = 1

    def holds(self, needed: int) -> bool:
        return needed <= self._steady

    def frames(self, needed: int) -> int:
        if needed > self._peak:
            self._peak = next((rate for rate in _RATES if rate >= needed), _RATES[-1])
        if self.holds(needed):
            return self._steady
        self._steady = min(4 * self._steady, _MAX_STEADY_RATE)
        return next((rate for rate in _RATES if rate >= needed), _COUNTS.round_up(needed))

    def end_epoch(self) -> None:
        self._steady = min(self._steady, self._peak)
        self._peak = 1


class Shaper:
    """Turns one answer into a Binary HTTP response that leaves a tick at a time.

    Until `finished`, seal what each `tick()` returns with `seal_frames(..., frame_size)`. Then
    send the empty final chunk.
    """

    def __init__(self, mode: Mode) -> None:
        self.finished = False
        self.frame_size = FRAME  # For the latest tick.
        self._holding = mode is Mode.HOLD
        self._head: bytes | None = None  # The HEAD record, and empty once that has left.
        self._data = b""
        self._last_type: int | None = None
        self._last_sent = False
        self._trailing = 0
        self._pace = _Pace()
        self._ticks = 0
        self._frames = 0
        self._total = 0  # The class of a stream's frames, once its ticks have reached theirs.

    def head(
        self,
        status: int,
        content_type: str,
        retry_after: int | None = None,
        code: str | None = None,
    ) -> None:
        if self._head is not None or self._last_type is not None:
            raise RuntimeError("an answer has one head, at its start")
        self._head = coding.encode_head(coding.Head(status, content_type, retry_after, code))

    def data(self, data: bytes) -> None:
        if self._head is None or self._last_type is not None:
            raise RuntimeError("data belongs between an answer's head and its end")
        self._data += data  # It comes once a tick, or once in all, so this seldom copies.

    def end(self, trailing: int = 0) -> None:
        """Marks the answer whole. Its last `trailing` bytes are closing events, with no token.

        If those overflow the rate they wait for the closing tick, or they would mark the true end.
        """
        if self._head is None or self._last_type is not None:
            raise RuntimeError("an answer has one end, after its head")
        self._last_type, self._trailing = coding.END, trailing

    def abort(self, trailing: int = 0) -> None:
        """Marks the answer broken off, unless it has ended. `trailing` is as in `end`."""
        if self._last_type is None:
            self._last_type, self._trailing = coding.ABORT, trailing

    def tick(self) -> bytes:
        """Return the plaintext for this tick, a whole number of frames."""
        if self.finished:
            raise RuntimeError("the answer has left")
        start = b"" if self._ticks else _START
        self._ticks += 1
        classes = _COUNTS if self._holding else _STREAM_COUNTS
        closing = self._last_type is not None and self._ticks == classes.round_up(self._ticks)

        records: list[bytes | memoryview] = []
        if closing or not self._holding:
            whole = len(start) + len(self._head or b"") + coding.RECORD.size + len(self._data)
            fits = closing or self._pace.holds(_frames_for(whole))
            records = self._take_records(0 if fits else self._trailing)
        size = sum(map(len, records))
        needed = _frames_for(len(start) + size)
        frames = (self._held_frames if self._holding else self._streamed_frames)(needed, closing)

        end = _END if self.finished else b""
        length = frames * FRAME - len(start) - _LENGTH_SIZE - len(end)
        return b"".join([start, varint.encode_wide(length), *records, bytes(length - size), end])

    def _held_frames(self, needed: int, closing: bool) -> int:
        if not closing:
            return 1
        self.finished = True
        self.frame_size = MAX_CHUNK  # The burst shows its class and no more, however it is cut.
        return _COUNTS.round_up(max(needed, FLOOR // FRAME))

    def _streamed_frames(self, needed: int, closing: bool) -> int:
        frames = self._pace.frames(needed)
        # After the end the rate stays, since a fall would show that the rest is filler.
        if self._ticks % _EPOCH == 0 and self._last_type is None:
            self._pace.end_epoch()
        if closing and not self._total:
            self._total = _STREAM_COUNTS.round_up(self._frames + frames)
        if self._total:
            frames = min(self._total - self._frames, max(frames, _MAX_TOP_UP))
        self._frames += frames
        self.finished = self._frames == self._total
        return frames

    def _take_records(self, kept: int) -> list[bytes | memoryview]:
        records: list[bytes | memoryview] = []
        if self._head:
            records.append(self._head)
            self._head = b""
        last_type, cut = None if kept else self._last_type, len(self._data) - kept
        if self._last_sent or not (cut or last_type):
            return records
        data, self._data = memoryview(self._data)[:cut], self._data[cut:]
        # The last record is the full one, so that a closing event is never split from END.
        last = max(len(data) - coding.MAX_PAYLOAD, 0)
        for start in range(0, last, coding.MAX_PAYLOAD):
            payload = data[start : min(start + coding.MAX_PAYLOAD, last)]
            records += coding.RECORD.pack(coding.DATA, len(payload)), payload
        records += coding.RECORD.pack(last_type or coding.DATA, len(data) - last), data[last:]
        self._last_sent = last_type is not None
        return records
