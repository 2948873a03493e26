"""A node's answer as the app reads it, with the seal and the cover taken off."""

import time
from collections.abc import Callable

from underseal._io.background import Background
from underseal._session.holdback import Holdback
from underseal._session.lag import Lag
from underseal._session.relay import SealedResponse, silent, whole_number
from underseal_core import cover
from underseal_core.choice import Ending
from underseal_core.errors import Error, FormatError, Timeout, Truncated
from underseal_core.protocol.constants import ERROR_FIELD, QUEUE_FIELD
from underseal_core.protocol.manifest import Model
from underseal_core.verify.node import VerifiedNode

_SLOWEST_LINK = 2048  # Bytes a second.
_TLS_RECORD = 16 << 10  # Bytes. None of them shows until the last has come.
_LINGER = 5.0  # Seconds by which filler that no app waits for may fall behind that pace.
_LONGEST_ERROR = 1 << 20


class NodeAnswer:
    """Gives what was authenticated before a fault, and then raises the fault.

    `ending` says what became of it, as far as is known, and `when_over` is told the last word.
    """

    def __init__(
        self,
        node: VerifiedNode,
        model: Model,
        path: str,
        sealed: SealedResponse,
        lag: Lag,
        timeout: float,
        background: Background,
    ) -> None:
        self.node = node
        self.model = model
        self._path = path
        self._sealed = sealed
        self._timeout = timeout
        self._background = background
        self._finishing = False
        self._over: Callable[[Ending], None] | None = None
        self._lag = lag
        self._deadline = 0.0
        self._unshaper: cover.Unshaper | None = None
        self._holdback: Holdback | None = None
        self._unread = b""
        self._fault: Error | None = None
        self._whole = False
        self._closed = False
        self.status = 0
        self.content_type = ""
        self.code: str | None = None  # Of the gateway's own error.
        self.retry_after: int | None = None
        self.dropped = ""  # What the table took out of the request.
        self.cache = False  # The node keeps the conversation, under a lease.
        self.queue = 0  # With `busy`.
        self.ending = Ending.EXCUSED

    @property
    def accepted(self) -> bool:
        """Whether the gateway took the request on, and so spent its token."""
        return self._unshaper is not None

    async def start(self, deadline: float, first: float, patience: float, *, held: bool) -> None:
        """Reads until the status is known. The first bytes are due at `first`.

        Only bytes that open end a silence. Others get the time that a slow link needs for them.
        So does the first TLS record of a `held` answer, which comes in one burst.
        """
        due = first
        while not (self.status or self._fault):
            coming = self._sealed.unopened + (_TLS_RECORD if held and self.accepted else 0)
            self._deadline = min(deadline, due + coming / _SLOWEST_LINK)
            await self._step()
            if not self._sealed.unopened:
                due = max(time.monotonic() + patience, 0 if self._sealed.head else first)
        if isinstance(self._fault, Timeout) and time.monotonic() < deadline:
            raise silent(self.node.name)
        if self._fault and not self._unread:
            raise self._fault

    async def preload(self, deadline: float) -> None:
        """Reads an error to its end, so that it can wait for the app while others are tried."""
        self._deadline = deadline
        while not (self._whole or self._fault) and len(self._unread) < _LONGEST_ERROR:
            await self._step()

    def when_over(self, over: Callable[[Ending], None]) -> None:
        self._over = over
        if self._closed and (self._whole or self._fault):
            self._tell()

    async def read(self) -> bytes:
        """Returns the next bytes, or none once the final chunk has opened."""
        # Filler keeps the connection busy, so the app's timeout counts from its last real data.
        self._renew()
        while not (self._unread or self._whole):
            if self._fault:
                raise self._fault
            if self._closed:
                raise Truncated("the answer was closed before it was whole")
            await (self._finish(wait=True) if self._ended else self._step())
        data, self._unread = self._unread, b""
        return data

    async def close(self) -> None:
        """Hangs up, to stop the model. If it has ended, the filler is still read, to hide when."""
        if self._closed or self._finishing:
            return
        if self._ended:
            self._leave()
            await self._finish(wait=False)
            return
        self._closed = True
        if not self._fault:
            self.ending = Ending.LOST if self._lag.stalled else Ending.ANSWERED
        await self._hang_up()

    async def _finish(self, *, wait: bool) -> None:
        self._finishing = True
        try:
            await self._background.run(self._read_filler, lambda: self._deadline, wait=wait)
        except BaseException:
            self._leave()
            raise

    async def _read_filler(self) -> None:
        while not (self._whole or self._fault):
            await self._step()

    def _leave(self) -> None:
        self._closed, self._deadline = True, time.monotonic() + _LINGER

    @property
    def _ended(self) -> bool:
        return self._unshaper is not None and self._unshaper.ended

    def _renew(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    async def _step(self) -> None:
        """Reads one piece from the relay into `_unread`, or a fault into `_fault`."""
        try:
            self._lag.wait()
            content = await self._sealed.read(self._deadline)
            self._lag.got(len(content))
            self._uncover(content)
        except BaseException as error:
            if self._may_be_the_relays(error):
                self.ending = Ending.LOST if self._ended or not self._closed else self.ending
            elif self._sealed.head:
                self.ending = Ending.ANSWERED
            if not isinstance(error, Error):
                await self._hang_up()
                raise
            self._fault = error
            if self._unshaper:
                self._offer(self._unshaper.salvage(), last=True)
        else:
            self._whole = self._sealed.done
            if self._whole:
                self.ending = Ending.ANSWERED
            if (
                self._unshaper and self._unshaper.closing
            ):  # A long answer's filler can outlast the app's timeout.
                self._deadline += len(content) / _SLOWEST_LINK
        if self._whole or self._fault:
            if self._holdback:
                self._unread += self._holdback.rest() if self._whole else self._holdback.salvage()
            await self._hang_up()

    def _may_be_the_relays(self, error: BaseException) -> bool:
        """Whether the relay may be to blame, and not the model or an app that changed its mind."""
        if isinstance(error, Timeout):
            return self._sealed.head is None or self._lag.stalled
        return not self._sealed.done if isinstance(error, Error) else self._lag.stalled

    async def _hang_up(self) -> None:
        self._closed = True
        self._tell()
        await self._sealed.close()

    def _tell(self) -> None:
        over, self._over = self._over, None
        if over:
            over(self.ending)

    def _uncover(self, content: bytes) -> None:
        if not (self.status or self._unshaper) and (head := self._sealed.head):
            fields = dict(head.fields)
            if "content-encoding" not in fields:
                self.status, self.content_type = head.status, fields.get("content-type", "")
                self.code = fields.get(ERROR_FIELD)
                self.retry_after = whole_number(fields.get("retry-after", ""))
                self.queue = whole_number(fields.get(QUEUE_FIELD, "")) or 0
            elif fields["content-encoding"] == cover.CODING:
                self._unshaper = cover.Unshaper()
            else:
                raise FormatError("the node's answer has an unknown content coding")
        if self._unshaper is None:
            self._unread += content
            return
        data = self._unshaper.feed(content)
        self._offer(data, last=self._unshaper.ended)
        if self._sealed.done:
            self._unshaper.finish()

    def _offer(self, data: bytes, *, last: bool) -> None:
        if not self._holdback and self._unshaper and (head := self._unshaper.head):
            self.status, self.content_type = head.status, head.content_type
            self.code, self.retry_after = head.code, head.retry_after
            self._holdback = Holdback(self._path, head.status, head.content_type)
        if self._holdback and data:
            self._unread += (self._holdback.feed_last if last else self._holdback.feed)(data)
