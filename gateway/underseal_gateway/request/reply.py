"""The three forms of a sealed reply: whole and padded, plainly streamed, and under cover."""

import asyncio
import time
from collections.abc import Awaitable, Coroutine

from aiohttp import web

from underseal_core import bhttp, cover, minimal
from underseal_core.cover import padding
from underseal_core.errors import Refusal
from underseal_core.ohttp import media
from underseal_core.ohttp.exchange import ServerResponse
from underseal_core.protocol.constants import ERROR_FIELD
from underseal_gateway.monitoring.metrics import ANSWERED, MODEL_ERROR
from underseal_gateway.request.model_answer import ModelAnswer
from underseal_gateway.request.ticker import Ticker
from underseal_net import server

# The outer head is always the same, whatever is inside.
_PRIVATE = ("Cache-Control", "private, no-store")
_WHOLE: server.Fields = (("Content-Type", media.RESPONSE), _PRIVATE)
_CHUNKED: server.Fields = (
    ("Content-Type", media.CHUNKED_RESPONSE),
    _PRIVATE,
    ("Incremental", "?1"),
)
_JSON = "application/json"

MAX_QUIET = 0.8  # Seconds from a covered request's last byte to its answer's first.

_QUICK_EVENTS = 8  # In a row, before a model counts as fast.
_BULK = 32 << 10  # Pieces this large are cheap already.
_SLICE = 256 << 10  # Sealed whole, a large burst would be held several times over.


class SealedReply:
    def __init__(
        self, request: web.BaseRequest, sealer: ServerResponse, chunked: bool, ticker: Ticker
    ) -> None:
        self.chunked = chunked
        self._request = request
        self._sealer = sealer
        self._ticker = ticker
        self._status = 0
        self._refusal: Refusal | None = None
        self._answer: ModelAnswer | None = None

    @property
    def outcome(self) -> str:
        """Says how the request has fared so far, for the metrics."""
        answer = self._answer
        if refusal := self._refusal or (answer and answer.failure):
            return refusal.code
        status = answer.status if answer else self._status
        return MODEL_ERROR if status >= 500 or status == 429 else ANSWERED

    def whole(
        self, status: int, content_type: str, content: bytes, *fields: tuple[str, str]
    ) -> web.StreamResponse:
        self._status = status
        head = bhttp.ResponseHead(status, (("content-type", content_type), *fields))
        return self._sealed(padding.pad(*bhttp.parts(head, content)))

    def unpadded(self, content_type: str, content: bytes) -> web.StreamResponse:
        """Answers under the challenge key, where padding would hide nothing."""
        head = bhttp.ResponseHead(200, (("content-type", content_type),))
        return self._sealed(bhttp.encode(head, content))

    def refuse(self, path: str, refusal: Refusal, *fields: tuple[str, str]) -> web.StreamResponse:
        self._refusal = refusal
        content = minimal.error_body(path, refusal)
        return self.whole(refusal.status, _JSON, content, (ERROR_FIELD, refusal.code), *fields)

    async def streamed(self, answer: ModelAnswer) -> web.StreamResponse:
        """Sends events as they come, for standard clients. The relay sees their sizes.

        Those of a fast model are gathered for a tick, which costs half the CPU.
        """
        self._answer = answer
        await answer.start()
        seal = self._sealer.seal
        head = bhttp.ResponseHead(
            answer.status, (("content-type", answer.content_type), *answer.fields)
        )
        response = await self._begin()
        await response.write(seal(bhttp.encode_head(head), final=False))
        data, quick = b"", 0
        while not answer.done:
            if data:
                await response.write(seal(bhttp.encode_content(data), final=False))
            if quick < _QUICK_EVENTS:
                asked = time.monotonic()
                data = await answer.read()
                quick = quick + 1 if time.monotonic() - asked < cover.TICK / 2 else 0
            else:
                await self._ticker.next_tick()
                data = answer.poll()
            if not 0 < len(data) < _BULK:
                quick = 0
        if answer.failure is None:
            last = bhttp.encode_content(data) + bhttp.encode_end()
            await response.write_eof(seal(last, final=True))
            return response
        if data:
            await response.write(seal(bhttp.encode_content(data), final=False))
        await server.break_off(self._request)  # With no final chunk, no client takes it for whole.
        return response

    async def covered(
        self, accept: Coroutine[None, None, ModelAnswer], path: str, mode: cover.Mode
    ) -> web.StreamResponse:
        """Accepts a prompt, and sends equal frames on the shared ticks until the end of a class.

        A quick refusal is raised. If `accept` is slow, cover starts without it, so that a client
        can take silence for a hung node. A refusal then comes as the answer.
        """
        shaper, sealer = cover.Shaper(mode), self._sealer
        accepting, filling = asyncio.create_task(accept), None
        try:
            await asyncio.wait([accepting], timeout=MAX_QUIET)
            if accepting.done():
                accepting.result()
            filling = asyncio.create_task(self._fill(shaper, accepting, path, mode))
            if mode is cover.Mode.HOLD:
                await asyncio.wait([filling], timeout=cover.TICK)
            frames = shaper.tick()
            if shaper.finished and len(frames) <= _SLICE:
                sealed = sealer.seal(frames, final=False) + sealer.seal(b"", final=True)
                return server.whole(self._request, _CHUNKED, sealed)
            response, streaming = await self._begin(), mode is cover.Mode.STREAM
            connection, last, missed = server.connection_of(self._request), 0, 0
            while True:
                # To wait for the link would bunch the model's events, and a relay that stalled it
                # could read their number off the burst. Only bulk may slow its model in that way.
                if (
                    connection.writing_paused
                    and mode is cover.Mode.STREAM
                    and not shaper.pace.bulky
                ):
                    connection.drop()
                    return response
                for start in range(0, len(frames), _SLICE):
                    await response.write(sealer.seal(frames[start : start + _SLICE], final=False))
                if shaper.finished:
                    break
                if not missed:
                    tick = await self._ticker.next_tick()
                    # A late gateway makes up its ticks, or its lateness would overflow them.
                    missed, last = min(tick - last, cover.SECOND) if last else 1, tick
                missed = max(missed - 1, 0)
                # A stream is read once a tick, which costs half the CPU.
                if filling.done() and filling.result() and streaming:
                    streaming = _feed_new_events(shaper, accepting.result())
                frames = shaper.tick()
            await response.write_eof(sealer.seal(b"", final=True))
            return response
        finally:
            accepting.cancel()
            if filling:
                filling.cancel()

    def _sealed(self, message: bytes) -> web.StreamResponse:
        sealed = self._sealer.seal(message, final=True)
        return server.whole(self._request, _CHUNKED if self.chunked else _WHOLE, sealed)

    async def _begin(self) -> web.StreamResponse:
        response = web.StreamResponse(headers=_CHUNKED)
        await response.prepare(self._request)
        return response

    async def _fill(
        self, shaper: cover.Shaper, accepting: Awaitable[ModelAnswer], path: str, mode: cover.Mode
    ) -> bool:
        """Gives the shaper a held answer, or a stream's head. Returns whether more will come."""
        try:
            answer = self._answer = await accepting
            if mode is cover.Mode.STREAM:
                shaper.pace.start_at(answer.rate)
                await answer.start()
                shaper.head(answer.status, answer.content_type, answer.retry_after)
                return True
            content = await answer.whole()
            shaper.head(answer.status, answer.content_type, answer.retry_after)
        except Refusal as refusal:
            self._refusal = refusal
            content = minimal.error_body(path, refusal)
            shaper.head(refusal.status, _JSON, code=refusal.code)
        shaper.data(content)
        shaper.end()
        return False


def _feed_new_events(shaper: cover.Shaper, answer: ModelAnswer) -> bool:
    """Gives the shaper what has come since the last tick. Returns whether more will."""
    shaper.data(answer.poll())
    if answer.failure is not None:
        shaper.abort(answer.trailing)
    elif answer.done:
        shaper.end(answer.trailing)
    return not answer.done
