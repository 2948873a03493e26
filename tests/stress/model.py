"""A model server whose answer follows from the prompt, so that a client can tell if it is whole.

It notes each prompt's name in a file before it answers, which outlasts `kill -9`.
"""

import asyncio
import itertools
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path

from aiohttp import web

from underseal_net import server

UNTIL_RELEASED = 0
SLOWER = 3  # How many times as long a model takes once it is told to be slow.
_names = itertools.count()


@dataclass(frozen=True)
class Prompt:
    stream: bool = True
    pieces: int = 2
    gap: float = 0.0  # Seconds after each piece.
    width: int = 0  # The least bytes in a piece.
    padding: int = 0  # Bytes added to the prompt.
    name: int = field(default_factory=_names.__next__)

    def document(self):
        text = f"{self.pieces} {self.gap} {self.width} {self.name} {'x' * self.padding}"
        messages = [{"role": "user", "content": text}]
        return {"model": "stand-in", "stream": self.stream, "messages": messages}

    @classmethod
    def read(cls, document):
        pieces, gap, width, name, padding = document["messages"][0]["content"].split(" ")
        return cls(document["stream"], int(pieces), float(gap), int(width), len(padding), int(name))

    def piece(self, number):
        text = b"%d:%d" % (self.name, number)
        return b'data: {"choices":[{"delta":{"content":"%b"}}]}\n\n' % text.ljust(self.width)

    def end(self, pieces):
        last = b'{"id":"%d of %d, in %d"}' % (self.name, self.padding, pieces)
        return b"data: %b\n\ndata: [DONE]\n\n" % last if self.stream else last

    def is_answered_by(self, answer):
        pieces = self.pieces or answer.count(b'"delta"')
        streamed = map(self.piece, range(pieces if self.stream else 0))
        return answer == b"".join(streamed) + self.end(self.pieces)


class Model:
    def __init__(self, ledger):
        self._ledger = ledger
        self._state = {"active": 0, "pieces": 0, "released": False, "slow": False, "full": False}
        self._running = asyncio.Event()
        self._running.set()

    async def handle(self, request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "stand-in"}]})
        if request.method == "GET":
            self._state["released"] |= request.path == "/release"
            self._state["slow"] |= request.path == "/slow"
            self._state["full"] |= request.path == "/full"
            if request.path == "/pause":
                self._running.clear()
            elif request.path == "/resume":
                self._running.set()
            return web.json_response(self._state)
        prompt = Prompt.read(json.loads(await request.content.read()))
        if self._state["full"]:
            return web.json_response({}, status=429, headers={"retry-after": "5"})
        self._ledger.write(b"%d\n" % prompt.name)
        self._state["active"] += 1
        try:
            return await self._answer(request, prompt)
        finally:
            self._state["active"] -= 1

    async def _answer(self, request, prompt):
        if prompt.stream:
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
        for number in range(prompt.pieces) if prompt.pieces else itertools.count():
            if prompt.stream:
                await response.write(prompt.piece(number))
            self._state["pieces"] += 1
            await asyncio.sleep(prompt.gap * (SLOWER if self._state["slow"] else 1))
            await self._running.wait()
            if self._state["released"] and prompt.pieces == UNTIL_RELEASED:
                break
        if not prompt.stream:
            return web.Response(body=prompt.end(prompt.pieces), content_type="application/json")
        await response.write_eof(prompt.end(prompt.pieces))
        return response


async def main(listen, folder):
    with Path(folder, "ledger").open("ab", buffering=0) as ledger:
        roomy = server.Limits(requests=6000, backed_up=6000, stall_time=3600)
        async with server.serve(Model(ledger).handle, listen, limits=roomy):
            print("ready", flush=True)
            await server.terminated()


if __name__ == "__main__":
    server.run(main(*sys.argv[1:]))
