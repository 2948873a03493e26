"""A model server's answer, filtered. Whatever goes wrong with it is a `Refusal`."""

import asyncio
from collections.abc import Awaitable, Callable

from underseal_core import bhttp, minimal
from underseal_core.cover.padding import size_class
from underseal_core.errors import FormatError, NetworkError, Refusal, TooLarge
from underseal_core.protocol.constants import MAX_STREAMED_ANSWER, MAX_WHOLE_ANSWER, Code
from underseal_gateway.backends.failure import model_down
from underseal_gateway.request import retry_after
from underseal_gateway.request.memory import Share
from underseal_net.upstream.pool import Response, UpstreamError

# How long a model may stay silent. An unstreamed call is silent until it is done.
MAX_SILENCE = 1800.0


class ModelAnswer:
    """Reads a model's answer. Closing it hangs up on the model, which stops it.

    `poll` and `read` do not raise, so that what came before a fault is never lost to it. They
    return that, and leave the answer `done` with a `failure`.
    """

    def __init__(
        self,
        post: Callable[[], Awaitable[Response]],
        path: str,
        stream: bool,
        share: Share,
        kept: int,
        on_done: Callable[[], None],
        rate: int,
        new_filter: Callable[..., minimal.AnswerFilter],
    ) -> None:
        self.path = path
        self.stream = stream
        self.rate = rate  # The tokens a second that its release expects at most.
        self.status = 0
        self.content_type = ""
        self.retry_after: int | None = None
        self.done = False
        self.failure: Refusal | None = None
        self.trailing = 0  # Once done, the bytes that the filter kept for the end.
        self._post: Callable[[], Awaitable[Response]] | None = post
        self._on_done = on_done  # Frees the model's slot, which cover may outlast.
        self._share = share
        self._kept = kept  # The bytes of the prompt that the filter holds.
        self._new_filter = new_filter
        self._response: Response | None = None
        self._size = 0
        self._charged = 0
        self._watchdog: asyncio.TimerHandle | None = None

    def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        if self._response:
            self._response.close()
        self._on_done()

    @property
    def fields(self) -> bhttp.Fields:
        """What passes of the model's head, besides the content type."""
        return (("retry-after", str(self.retry_after)),) if self.retry_after else ()

    async def start(self) -> None:
        """Waits for its turn, sends the prompt, and waits for the answer's head."""
        try:
            await self._start()
        except Refusal:
            self.close()
            raise

    async def _start(self) -> None:
        post, self._post = self._post, None
        assert post is not None
        try:
            response = self._response = await post()
        except TimeoutError:
            raise Refusal(504, "backend_timeout", "the model server did not answer") from None
        except NetworkError as error:
            unsent = isinstance(error, UpstreamError) and not error.maybe_sent
            raise (model_down() if unsent else _broken(error)) from None
        self._charged = size_class(self._kept) if self._kept else 0
        self._share.release(keep=self._charged)
        if response.status < 400 and response.status != 200:  # No redirect reaches a client.
            raise Refusal(502, Code.BACKEND_FAILED, f"the model server answered {response.status}")
        self._filter = self._new_filter(
            self.path, response.status, response.headers.get("content-type"), stream=self.stream
        )
        self.status, self.content_type = response.status, self._filter.content_type
        if response.status in (429, 503):
            self.retry_after = retry_after.coarse(response.headers.get("retry-after", ""))
        if response.arriving:
            self._watch(response, -1)

    def poll(self) -> bytes:
        """Returns what has come since the last tick."""
        assert self._response is not None
        try:
            return self._filtered(self._response, self._response.poll())
        except NetworkError as error:
            return self._fail(_broken(error))

    async def read(self) -> bytes:
        """Waits for more of the answer. What it returns may be empty before it is `done`."""
        assert self._response is not None
        try:
            return self._filtered(self._response, await self._response.read())
        except NetworkError as error:
            return self._fail(_broken(error))

    async def whole(self) -> bytes:
        await self.start()
        parts = []
        while not self.done:
            if part := await self.read():  # Joining a single part copies nothing.
                parts.append(part)
            if self.failure is not None:
                raise self.failure
            self._charge(self._size)
            if self._size > MAX_WHOLE_ANSWER:
                self.close()
                raise _too_long(MAX_WHOLE_ANSWER)
        return b"".join(parts)

    def _filtered(self, response: Response, data: bytes) -> bytes:
        room, events = MAX_STREAMED_ANSWER - self._size, b""
        self._size += len(data)
        try:
            events = self._filter.feed(data[:room])
            if self._filter.fault is not None:  # The model may never send another byte.
                return events + self._fail(_broken(self._filter.fault))
            if len(data) > room:
                return events + self._fail(_too_long(MAX_STREAMED_ANSWER))
            self._charge(self._filter.held)  # A stream can be one huge event, or no stream at all.
            if not response.done:
                return events
            last = self._filter.finish()
        except FormatError as error:
            return events + self._fail(_broken(error))
        except Refusal as refusal:
            return events + self._fail(refusal)
        self._on_done()
        self.done, self.trailing = True, len(last) if self._filter.streams else 0
        return events + last

    def _fail(self, refusal: Refusal) -> bytes:
        """Stops the model, and returns the last events that the client is to get."""
        assert self._response is not None
        self._response.close()
        self._on_done()
        last = self._filter.salvage()
        if (
            refusal.code != Code.BACKEND_FAILED
        ):  # A bare cut would put the blame on the model server.
            last += self._filter.error_event(refusal)
        self.done, self.failure, self.trailing = True, refusal, len(last)
        return last

    def _charge(self, held: int) -> None:
        held += self._kept
        if held > self._charged:
            held = size_class(held)  # Or the room that is left would tell the exact size.
            self._share.take(held - self._charged)
            self._charged = held

    def _watch(self, response: Response, size_then: int) -> None:
        # A timer for each read would cost more than the read.
        if self._size == size_then:
            response.close()
        else:
            loop = asyncio.get_running_loop()
            self._watchdog = loop.call_later(MAX_SILENCE, self._watch, response, self._size)


def _broken(error: Exception) -> Refusal:
    # These errors have fixed texts, which quote nothing that the model server said.
    if isinstance(error, TooLarge):
        return Refusal(502, "answer_too_large", str(error))
    return Refusal(502, Code.BACKEND_FAILED, f"the model server failed: {error}")


def _too_long(limit: int) -> Refusal:
    return Refusal(502, "answer_too_large", f"the answer is larger than {limit >> 20} MiB")
