"""A node's answer as the app reads it, with the seal and the cover taken off."""

import time
from collections.abc import Callable

from underseal.relay import Inner
from underseal_core import cover
from underseal_core.errors import Error, FormatError, Timeout, Truncated
from underseal_core.protocol import ERROR_FIELD
from underseal_core.verifier import VerifiedNode


class Answer:
    """`on_lost` hears of a failure that the relay may have caused."""

    def __init__(
        self, node: VerifiedNode, inner: Inner, timeout: float, on_lost: Callable[[Error], None]
    ) -> None:
        self.node = node
        self._inner = inner
        self._timeout = timeout
        self._on_lost = on_lost
        self._unshaper: cover.Unshaper | None = None
        self._first = b""
        self._whole = False
        self._closed = False
        self.status = 0
        self.content_type = ""
        self.refusal: str | None = None

    async def start(self, deadline: float) -> None:
        """Reads until the status is known."""
        while not self.status:
            self._first += await self._step(deadline)

    async def read(self) -> bytes:
        """The next bytes, or none once the final chunk has opened."""
        data, self._first = self._first, b""
        # Filler keeps the connection busy, so the app's timeout counts from its last real data.
        deadline = time.monotonic() + self._timeout
        while not data and not self._whole:
            data = await self._step(deadline)
        return data

    async def close(self) -> None:
        """Hanging up stops the model. But after its end, that would show the relay when."""
        try:
            while self._unshaper and self._unshaper.ended and not (self._whole or self._closed):
                await self.read()
        finally:
            self._closed = True
            await self._inner.close()

    async def _step(self, deadline: float) -> bytes:
        if self._closed:
            raise Truncated("the answer was closed before it was whole")
        try:
            data = self._uncover(await self._inner.read(deadline))
        except BaseException as error:
            # A model that is slow, or broke off, is not the relay's doing.
            slow = isinstance(error, Timeout) and self._inner.head is not None
            if isinstance(error, Error) and not (slow or self._inner.done or self._closed):
                self._on_lost(error)
            self._closed = True
            await self._inner.close()
            raise
        self._whole = self._inner.done
        return data

    def _uncover(self, content: bytes) -> bytes:
        if not (self.status or self._unshaper) and (head := self._inner.head):
            fields = dict(head.fields)
            if "content-encoding" not in fields:
                self.status, self.content_type = head.status, fields.get("content-type", "")
                self.refusal = fields.get(ERROR_FIELD)
            elif fields["content-encoding"] == cover.CODING:
                self._unshaper = cover.Unshaper()
            else:
                raise FormatError("the node's answer has an unknown content coding")
        if self._unshaper is None:
            return content
        data = self._unshaper.feed(content)
        if self._unshaper.head:
            self.status, self.content_type = self._unshaper.head
        if self._inner.done:
            self._unshaper.finish()
        return data
