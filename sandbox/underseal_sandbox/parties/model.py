"""A stand-in for a model server. It says so, and repeats the last thing that the user said."""

import asyncio
import json
import re
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from underseal_core import minimal
from underseal_core.errors import FormatError, Refusal
from underseal_core.minimal import multipart
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.manifest import Model
from underseal_core.schema import Record, from_json
from underseal_sandbox.parties import model_answers

NAME = "stand-in"
GREETING = "I am a stand-in, not a real model. You said: "

_MAX_PIECES = 200
_MAX_RECORDS = 1000
_MAX_RECORDED_BYTES = 64 << 20


@dataclass(frozen=True)
class Received:
    method: str
    path: str
    headers: dict[str, str]  # Names in lower case.
    body: bytes
    peer: str | None


class _Control(Record):
    delay: float | None = None
    status: int | None = None
    retry_after: str | None = None


class StandIn:
    """Serves the stand-in model. Each piece of an answer takes `delay` seconds.

    It runs `slots` prompts at once. Set `status` to have it refuse each prompt, with `retry_after`;
    at 503 it fails its health check too, as a server that is loading does. From another process,
    post any of these three as JSON to `/control`.
    """

    NAME = NAME

    def __init__(self, delay: float = 0.0, slots: int = 4096) -> None:
        self.delay = delay
        self.status = 200
        self.retry_after: str | None = None
        self._slots = asyncio.Semaphore(slots)
        self.received: deque[Received] = deque()  # The newest requests, oldest first.
        self.active = 0  # Answers in progress, streamed or not.
        self._recorded_bytes = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.content.read()
        if request.path == "/health":
            return _json(b"{}", 503 if self.status == 503 else 200)
        if request.path == "/props":  # It keeps no prompt, so it has no slot to erase.
            return _json(b'{"total_slots": 0}')
        if request.path == "/control":
            return self._control(body)
        headers = {name.lower(): value for name, value in request.headers.items()}
        self._record(Received(request.method, request.raw_path, headers, body, request.remote))
        self.active += 1
        try:
            call = minimal.parse(request.method, request.raw_path, list(headers.items()), body)
            if isinstance(call, minimal.Listing):
                return _json(minimal.listing(call.path, [Model(NAME, "0" * 64, "llama.cpp")]))
            if self.status != 200:
                refusal = Refusal(self.status, "stand_in", "the stand-in was told to refuse")
                response = _json(minimal.error_body(call.path, refusal), self.status)
                if self.retry_after:
                    response.headers["Retry-After"] = self.retry_after
                return response
            route = ROUTES[call.path]
            if route.form:
                asked = multipart.read(headers["content-type"], body, route.shape.rules)
            else:
                asked = json.loads(body)
            async with self._slots:
                return await self._answer(request, call, asked)
        except Refusal as refusal:
            return _json(minimal.error_body(request.path, refusal), refusal.status)
        finally:
            self.active -= 1

    def _control(self, body: bytes) -> web.Response:
        try:
            told = from_json(body, _Control, "the stand-in's settings")
        except FormatError as error:
            raise Refusal(400, "bad_request", str(error)) from None
        self.delay = self.delay if told.delay is None else told.delay
        if told.status:
            self.status, self.retry_after = told.status, told.retry_after
        return _json(b"{}")

    def _record(self, received: Received) -> None:
        if not self.received:  # A test may have cleared it.
            self._recorded_bytes = 0
        while self.received and (
            len(self.received) >= _MAX_RECORDS or self._recorded_bytes > _MAX_RECORDED_BYTES
        ):
            self._recorded_bytes -= len(self.received.popleft().body)
        self.received.append(received)
        self._recorded_bytes += len(received.body)

    async def _answer(
        self, request: web.BaseRequest, call: minimal.Call, asked: dict[str, Any]
    ) -> web.StreamResponse:
        said = _said(asked)
        reply = model_answers.StandInReply(
            asked, _pieces(GREETING) + _pieces(said), len(_pieces(said))
        )
        if not call.stream:
            await asyncio.sleep(self.delay * len(reply.pieces))
            whole = model_answers.WHOLE[call.path](reply)
            if isinstance(whole, str):
                return web.Response(text=whole)
            return _json(json.dumps(whole, ensure_ascii=False).encode())
        response = web.StreamResponse()
        lines = call.path.startswith("/api/")
        response.content_type = "application/x-ndjson" if lines else "text/event-stream"
        with suppress(ConnectionError):
            await response.prepare(request)
            for event in model_answers.STREAMED[call.path](reply):
                if self.delay:
                    await asyncio.sleep(self.delay)
                await response.write(_frame(event, lines).encode())
            await response.write_eof()
        return response


def _json(body: bytes, status: int = 200) -> web.Response:
    return web.Response(body=body, status=status, content_type="application/json")


def _frame(event: dict[str, Any] | str, lines: bool) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    text = json.dumps(event, ensure_ascii=False)
    if lines:
        return text + "\n"
    return (f"event: {event['type']}\n" if "type" in event else "") + f"data: {text}\n\n"


def _said(asked: dict[str, Any]) -> str:
    if isinstance(audio := asked.get("file"), multipart.File):
        return f"{len(audio.content)} bytes of audio"
    said = asked.get("messages") or asked.get("input") or asked.get("prompt")
    if isinstance(said, list):
        turns = [turn for turn in said if isinstance(turn, dict) and turn.get("role") == "user"]
        said = turns[-1].get("content") if turns else said
    if isinstance(said, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in said]
        said = " ".join(part for part in parts if isinstance(part, str))
    return said if isinstance(said, str) else ""


def _pieces(text: str) -> list[str]:
    """Splits a text into words, or a long one into larger pieces, so that it ends soon."""
    if len(text) <= 20 * _MAX_PIECES:
        words = re.findall(r"\S+\s*|\s+", text)
        if len(words) <= _MAX_PIECES:
            return words
    size = -(-len(text) // _MAX_PIECES)
    return [text[start : start + size] for start in range(0, len(text), size)]
