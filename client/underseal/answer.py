"""A node's answer as the app reads it, with the seal and the cover taken off."""

import time
from collections.abc import Callable

from underseal.relay import Inner
from underseal_core import cover
from underseal_core.errors import Error, FormatError
from underseal_core.protocol import ERROR_FIELD


class Answer:
    def __init__(self, inner: Inner, timeout: float, on_failure: Callable[[Error], None]) -> None:
        self._inner = inner
        self._timeout = timeout
        self._on_failure = on_failure
        self._unshaper: cover.Unshaper | None = None
        self._head_seen = False
        self._first = b""
        self._over = False
        self.status = 0
        self.content_type = ""
        self.refusal: str | None = None

    async def start(self) -> None:
        """Reads until the status is known."""
        deadline = time.monotonic() + self._timeout
        while not self.status:
            self._first += await self._step(deadline)

    async def read(self) -> bytes:
        """The next bytes, or none once the final chunk has opened."""
        data, self._first = self._first, b""
        # Filler keeps the connection busy, so the app's timeout counts from its last real data.
        deadline = time.monotonic() + self._timeout
        while not data and not self._over:
            data = await self._step(deadline)
        return data

    async def close(self) -> None:
        """Hanging up stops the model. But after its end, that would show the relay when."""
        try:
            while self._unshaper and self._unshaper.ended and not self._over:
                await self.read()
        finally:
            self._over = True
            await self._inner.close()

    async def _step(self, deadline: float) -> bytes:
        try:
            data = self._uncover(await self._inner.read(deadline))
        except BaseException as error:
            self._over = True
            if isinstance(error, Error):
                self._on_failure(error)
            await self._inner.close()
            raise
        self._over = self._inner.done
        return data

    def _uncover(self, content: bytes) -> bytes:
        if not self._head_seen and (head := self._inner.head):
            self._head_seen = True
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
