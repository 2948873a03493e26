"""Parties that a test scripts, put into a sandbox: a meddling relay, a misbehaving model."""

import json
import os
import re
import time
from contextlib import contextmanager
from typing import NamedTuple

import httpx
from aiohttp import web

from underseal_core import bhttp
from underseal_core.ohttp import exchange, hpke, keyconfig, media
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_net import server
from underseal_net.upstream.pool import Pool

CHAT = "/v1/chat/completions"


def chat(text="hello", **fields):
    return {"model": "stand-in", "messages": [{"role": "user", "content": text}], **fields}


def event(text):
    return b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": text}}]}).encode()


DONE = b"data: [DONE]\n\n"


def prompts(sandbox):
    """The bodies of the prompts that reached the stand-in model."""
    return [seen.body for seen in sandbox.parties["model"].received if seen.method == "POST"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def on_loop(sandbox, function, *arguments):
    async def run():
        return function(*arguments)

    return sandbox.call(run())


def refresh_logs(sandbox, *names):
    for name in names or sandbox.plan.nodes:
        sandbox.call(sandbox.parties[name].log.refresh())


def edited_service(sandbox, **settings):
    text = sandbox.service.read_text()
    for name, value in settings.items():
        text, count = re.subn(
            rf"(?m)^{name} = (\[[^]]*]|.*)$", f"{name} = {json.dumps(value)}", text
        )
        assert count == 1
    path = sandbox.plan.path(f"service-{os.urandom(4).hex()}.toml")
    path.write_text(text)
    return path


@contextmanager
def serving(sandbox, handler, listen="127.0.0.1:0", tls=None):
    block = server.serve(handler, listen, tls, drain_time=0)
    try:
        yield sandbox.call(block.__aenter__())
    finally:
        sandbox.call(block.__aexit__(None, None, None))


@contextmanager
def scripted_model(sandbox, handler, name="model"):
    async def handle(request):
        probe = request.path in ("/health", "/props")
        return web.Response() if probe else await handler(request)

    sandbox.stop(name)
    with serving(sandbox, handle, sandbox.plan.listen(name)):
        yield
    sandbox.start(name)


async def begin_stream(request):
    await request.read()
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    return response


class Post(NamedTuple):
    node: str
    headers: dict
    body: bytes

    @property
    def is_challenge(self):
        return self.body[0] == challenge.KEY_ID


class Meddler:
    """A relay. `meddle(post, request)` may answer, or return a node to send it to, or None."""

    def __init__(self, sandbox, meddle):
        self._sandbox = sandbox
        self.meddle = meddle
        self.posts = []
        self.answers = []  # The bytes so far of each answer that is not a challenge's.
        self.whole = 0  # How many of those were passed on to their end.

    @property
    def sealed(self):
        return [post for post in self.posts if not post.is_challenge]

    @property
    def challenges(self):
        return [post for post in self.posts if post.is_challenge]

    async def handle(self, request):
        if request.method == "GET":  # The client asks whether the relay is there.
            return web.Response(status=404)
        headers = {name.lower(): value for name, value in request.headers.items()}
        post = Post(request.path[1:], headers, await request.content.read())
        self.posts.append(post)
        verdict = self.meddle and await self.meddle(post, request)
        if isinstance(verdict, web.StreamResponse):
            return verdict
        with await self.forward(post, verdict) as answer:
            headers = {"content-type": answer.headers["content-type"]}
            response = web.StreamResponse(status=answer.status, headers=headers)
            await response.prepare(request)
            record = bytearray()
            if not post.is_challenge:
                self.answers.append(record)
            while piece := await answer.read():
                record += piece
                await response.write(piece)
            self.whole += not post.is_challenge
            return response

    async def forward(self, post, node=None):
        pool = Pool(self._sandbox.plan.url(node or post.node))
        pool.close()
        fields = [("content-type", post.headers["content-type"])]
        return await pool.request("POST", GATEWAY_PATH, fields, post.body)

    async def fetch(self, post):
        return await (await self.forward(post)).read_all(1 << 26)


@contextmanager
def meddling(sandbox, meddle=None, tls=None, **settings):
    relay = Meddler(sandbox, meddle)
    with serving(sandbox, relay.handle, tls=tls) as listener:
        relay.url = listener.url
        relay.service = edited_service(sandbox, relay=listener.url, **settings)
        yield relay


def sealed_reply(body):
    return web.Response(body=body, content_type=media.CHUNKED_RESPONSE)


def key_problem():
    body = json.dumps({"type": media.KEY_PROBLEM}).encode()
    return web.Response(status=400, body=body, content_type=media.PROBLEM)


class Opened(NamedTuple):
    status: int
    fields: dict
    content: bytes

    @property
    def code(self):
        return self.fields.get("underseal-error")


class Standard:
    """A plain RFC 9458 client that talks straight to a gateway and verifies nothing."""

    def __init__(self, sandbox, node="node-1"):
        self.url = sandbox.plan.gateway_url(node)
        self.http = httpx.Client(trust_env=False, verify=False, timeout=60)

    def key(self, kem_id=hpke.X25519):
        configs = keyconfig.decode_list(self.http.get(self.url).content)
        return next(config for config in configs if config.kem_id == kem_id)

    def post(self, sealed, chunked=False):
        kind = media.CHUNKED_REQUEST if chunked else media.REQUEST
        return self.http.post(self.url, content=sealed, headers={"content-type": kind})

    def seal(self, message, key=None, chunked=False):
        request = exchange.ClientRequest(key or self.key(), chunked=chunked)
        return request.seal(message, final=True), request.response()

    def open(self, response, opener):
        assert response.status_code == 200
        decoder = bhttp.ResponseDecoder()
        content = decoder.feed(opener.feed(response.content) + opener.finish())
        decoder.finish()
        return Opened(decoder.head.status, dict(decoder.head.fields), content)

    def ask(self, message, key=None, chunked=False):
        sealed, opener = self.seal(message, key, chunked)
        return self.open(self.post(sealed, chunked), opener)

    def evidence(self, nonce):
        sealed, opener = challenge.seal(nonce, 1 << 22)
        return parcel.unpack(self.open(self.post(sealed), opener).content, {})[0]


def message(document=None, path=CHAT, method="POST", fields=()):
    head = bhttp.RequestHead(method, "https", "anywhere.example", path, fields)
    return bhttp.encode(head, b"" if document is None else json.dumps(document).encode())
