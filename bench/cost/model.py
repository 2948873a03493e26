"""A model server that costs next to nothing, with the prompts it takes. Run as a module, it serves.

Its answers have llama.cpp's shape, with the fields that a gateway must remove. It gives an OHTTP
media type back for one, so that it can also stand behind a relay.
"""

import asyncio
import json
import sys
from dataclasses import dataclass
from functools import cache, cached_property

import msgspec
from aiohttp import web

from cost.measure import require
from underseal_net import server

NAME = "bench"
PATH = "/v1/chat/completions"
KIB, MIB = 1 << 10, 1 << 20

_PROSE = 'A relay learns who asks, and the node what is asked: "never both", says Zoë.\n'
_WORD = " word"
_COMMON = {
    "created": 1798761600,
    "id": "chatcmpl-5GZ1hQmLw0cXk7TqB3vNfYd8RaJ2uPes",
    "model": NAME,
    "system_fingerprint": "b7600-0123abcde",
}
_USAGE = {"completion_tokens": 200, "prompt_tokens": 200, "total_tokens": 400}


@dataclass(frozen=True)
class Job:
    """A request of `up` bytes. Its answer has `down` bytes, or is a stream of `events`."""

    up: int = KIB
    down: int = KIB
    events: int = 0
    rate: int = 100  # Events a second.
    wait: int = 0  # Milliseconds before an unstreamed answer.

    @cached_property
    def body(self) -> bytes:
        # Ordinary fields carry the order, since the gateway lets no others through.
        order = {"stream": bool(self.events), "max_tokens": self.events or self.down}
        order |= {"top_k": self.wait} if self.wait else {}
        messages = [{"role": "user", "content": "@"}]
        return _filled({"model": NAME, "messages": messages, "seed": self.rate, **order}, self.up)

    def check(self, status: int, content: bytes) -> None:
        require(status == 200, f"the answer has status {status}: {content[:200]!r}")
        if self.events:
            whole = content.count(_WORD.encode()) == self.events and b"[DONE]" in content[-16:]
        else:
            whole = json.loads(content)["choices"] == _choices(self.down)
        require(whole, "the answer is not the model's")


def _filled(document: dict[str, object], size: int) -> bytes:
    """JSON of exactly `size` bytes, with prose in place of its "@"."""
    frame, line = msgspec.json.encode(document), msgspec.json.encode(_PROSE)[1:-1]
    lines, rest = divmod(size - len(frame) + 1, len(line))
    return frame.replace(b"@", line * lines + b"." * rest)


@cache
def _answer(size: int) -> bytes:
    choice = {"finish_reason": "stop", "index": 0, "message": {"role": "assistant", "content": "@"}}
    rest = {"object": "chat.completion", "usage": _USAGE, "timings": {"predicted_ms": 2000.0}}
    return _filled({"choices": [choice], **_COMMON, **rest}, size)


@cache
def _choices(size: int) -> object:
    return json.loads(_answer(size))["choices"]


class _Order(msgspec.Struct):
    max_tokens: int
    seed: int
    stream: bool = False
    top_k: int = 0


_EVENT = b"data: %b\n\n" % msgspec.json.encode(
    {
        "choices": [{"finish_reason": None, "index": 0, "delta": {"content": _WORD}}],
        **_COMMON,
        "object": "chat.completion.chunk",
    }
)


async def handle(request: web.BaseRequest) -> web.StreamResponse:
    if request.method == "GET":
        return web.json_response({"data": [{"id": NAME}]})
    order = msgspec.json.decode(await request.content.read(), type=_Order)
    kind = "text/event-stream" if order.stream else "application/json"
    if request.content_type.startswith("message/ohttp"):
        kind = request.content_type.replace("-req", "-res")
    if order.top_k:
        await asyncio.sleep(order.top_k / 1000)
    if not order.stream:
        return web.Response(body=_answer(order.max_tokens), content_type=kind)
    response, loop = web.StreamResponse(headers={"Content-Type": kind}), asyncio.get_running_loop()
    await response.prepare(request)
    began = loop.time()
    for number in range(1, order.max_tokens + 1):
        # When late it still pauses, or events would merge and look cheaper than they are.
        await asyncio.sleep(max(began + number / order.seed - loop.time(), 0.5 / order.seed))
        await response.write(_EVENT)
    await response.write_eof(b"data: [DONE]\n\n")
    return response


async def _serve(listen: str) -> None:
    async with server.serve(handle, listen, drain_time=0):
        await server.terminated()


if __name__ == "__main__":
    server.run(_serve(sys.argv[1]))
