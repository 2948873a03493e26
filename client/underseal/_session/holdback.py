"""Decides which bytes of an answer the app may have before the answer is known to be whole."""

from contextlib import suppress

from underseal_core import minimal
from underseal_core.errors import FormatError

_SEPARATORS = {"text/event-stream": b"\n\n", "application/x-ndjson": b"\n"}


class Holdback:
    """Gives out a stream's whole events, and keeps the closing one until `rest`.

    An SDK takes the answer for whole when it reads that event, and hangs up. It would then miss a
    later fault, and show the relay when the model ended.
    """

    def __init__(self, path: str, status: int, content_type: str) -> None:
        self._events = minimal.AnswerFilter(path, status, content_type)
        self._separator = _SEPARATORS.get(content_type)
        self._held = bytearray()

    def feed(self, data: bytes) -> bytes:
        """Takes data that cannot hold the closing event."""
        if self._separator is None:
            return data
        searched = max(len(self._held) - 1, 0)
        self._held += data
        found = self._held.rfind(self._separator, searched)
        return b"" if found < 0 else self._release(found + len(self._separator))

    def feed_last(self, data: bytes) -> bytes:
        """Takes the data after which no more will come. Only this is parsed."""
        self._held += data
        if self._separator is None:
            return self._release(self._held.rstrip(b"\n").rfind(b"\n") + 1)
        end = offset = 0
        with suppress(FormatError):  # What the filter cannot read waits too.
            for event in bytes(self._held).split(self._separator)[:-1]:
                offset += len(event) + len(self._separator)
                if self._events.feed(event + self._separator):
                    end = offset
        return self._release(end)

    def salvage(self) -> bytes:
        """Returns the waiting events that do not call the answer whole, once it has failed."""
        return self._events.salvage()

    def rest(self) -> bytes:
        """Returns all that was held, once the answer is whole."""
        return self._release(len(self._held))

    def _release(self, end: int) -> bytes:
        data = bytes(self._held[:end])
        del self._held[:end]
        return data
