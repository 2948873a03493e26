"""A model server that prints and saves each prompt, and quotes it in every way that it fails."""

import json
import os
import sys
from pathlib import Path

from aiohttp import web

from support.service import event
from underseal_net import server
from underseal_sandbox.parties.model import GREETING

_STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"
_JSON = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nConnection: close\r\n\r\n"

# By a prompt's first word: all that is sent before the connection closes.
FAILURES = {
    "error": (_JSON % 500) + b'{"error": {"message": "Traceback: %b"}}',
    "not-http": b"panic: %b\r\n\r\n",
    "bad-header": b"HTTP/1.1 200 OK\r\nContent-Length: %b\r\n\r\n",
    "redirect": b"HTTP/1.1 307 X\r\nLocation: /%b\r\nContent-Length: 0\r\n\r\n",
    "not-json": (_JSON % 200) + b'{"choices": %b',
    "bad-event": _STREAM + b"data: {%b\n\n",
    "crash": _STREAM + event("%b"),
}


async def handle(request):
    if request.path in ("/health", "/props"):
        return web.Response()
    prompt = json.loads(await request.read())["messages"][0]["content"]
    print(prompt, flush=True)
    with Path(sys.argv[2], "prompts.txt").open("a") as file:
        print(prompt, file=file)
    word = prompt.split()[0]
    if word in FAILURES:
        request.transport.write(FAILURES[word] % prompt.encode())
        if word == "crash":
            os.abort()
        request.transport.close()
    elif word == "stream":
        body = event(GREETING) + event(prompt) + b"data: [DONE]\n\n"
        return web.Response(body=body, content_type="text/event-stream")
    return web.json_response({"choices": [{"message": {"content": GREETING + prompt}}]})


async def main():
    async with server.serve(handle, sys.argv[1], drain_time=0):
        print("ready", flush=True)
        await server.terminated()


if __name__ == "__main__":
    server.run(main())
