"""Two kinds of client: the SDK, and a light one that verifies nothing and costs little."""

import asyncio
import json
import os

import underseal
from stress.model import Prompt
from stress.watch import PATIENCE
from support.service import CHAT
from underseal_core import bhttp, cover
from underseal_core.cover import padding
from underseal_core.errors import Refusal
from underseal_core.ohttp import exchange, hpke, keyconfig, media
from underseal_core.protocol import challenge, parcel
from underseal_core.protocol.constants import AUTHORITY, MAX_EVIDENCE
from underseal_net.upstream.pool import Pool


class Light:
    def __init__(self, service, node="node-1"):
        self.keys = {}
        self._pool = Pool(service.relay_url, tls=service.tls(), connect_time=PATIENCE)
        self._target = f"/{node}"

    async def __aenter__(self):
        await self.fetch_keys()
        return self

    async def __aexit__(self, *_):
        self._pool.close()

    async def fetch_keys(self):
        response = await self._request("GET", (), b"")
        configs = keyconfig.decode_list(await response.read_all(1 << 16))
        self.keys = {config.kem_id: config for config in configs}

    def seal(self, prompt, covered):
        """Covered, it is what the SDK sends; otherwise what a standard client does."""
        mode = cover.Mode.STREAM if prompt.stream else cover.Mode.HOLD
        fields = [cover.request_field(mode)] if covered else []
        head = bhttp.RequestHead("POST", "https", AUTHORITY, CHAT, fields)
        message = bhttp.encode(head, json.dumps(prompt.document()).encode())
        key = self.keys[hpke.XWING if covered else hpke.X25519]
        request = exchange.ClientRequest(key, chunked=covered or prompt.stream)
        return request.seal(padding.pad(message), final=True), request.response()

    async def begin(self, prompt, covered):
        sealed, opener = self.seal(prompt, covered)
        return Answer(await self.post(sealed, covered or prompt.stream), opener, prompt)

    async def ask(self, prompt, covered):
        await (await self.begin(prompt, covered)).finish()

    async def post(self, sealed, chunked):
        kind = media.CHUNKED_REQUEST if chunked else media.REQUEST
        return await self._request("POST", [("content-type", kind)], sealed)

    async def evidence(self):
        sealed, opener = challenge.seal(os.urandom(challenge.NONCE_SIZE), MAX_EVIDENCE)
        content = await Answer(await self.post(sealed, False), opener).read_all()
        return parcel.unpack(content, {})[0]

    async def _request(self, method, fields, body):
        response = await self._pool.request(method, self._target, fields, body)
        if response.status != 200:
            problem = json.loads(await response.read_all(4096))
            raise Refusal(response.status, problem.get("code", "key_problem"), str(problem))
        return response


class Answer:
    def __init__(self, response, opener, prompt=None):
        self.content = bytearray()
        self.close = response.close
        self._response, self._opener, self._prompt = response, opener, prompt
        self._decoder, self._unshaper = bhttp.ResponseDecoder(), cover.Unshaper()

    async def read_all(self):
        with self._response:
            while piece := await self._response.read():
                self._take(self._opener.feed(piece))
        self._take(self._opener.finish())
        self._decoder.finish()
        status = self._decoder.head.status
        if self._covered():
            self._unshaper.finish()
            status = self._unshaper.head[0]
        if status != 200:
            raise refusal(status, self.content)
        return bytes(self.content)

    async def finish(self):
        """Returns on a whole answer and raises a typed error on any other, or the test fails."""
        assert self._prompt.is_answered_by(await self.read_all()), "a wrong answer passed as whole"

    def _take(self, plaintext):
        if content := self._decoder.feed(plaintext):
            self.content += self._unshaper.feed(content) if self._covered() else content

    def _covered(self):
        return ("content-encoding", cover.CODING) in self._decoder.head.fields


def refusal(status, content):
    error = json.loads(content)["error"]
    return Refusal(status, error["code"], error["message"])


def sdk(service, **options):
    return underseal.AsyncClient(service.service, tls=service.tls(), **options)


async def ask_sdk(client, prompt):
    """Like `Light.ask`, and returns the name of the node that answered."""
    response = await client.post(CHAT, json=prompt.document())
    if response.status_code != 200:
        raise refusal(response.status_code, response.content)
    assert prompt.is_answered_by(response.content), "a wrong answer passed as whole"
    return response.headers["underseal-node"]


async def outcome(asking):
    """The word "whole", or the name of a typed error. A hang or any other error is raised."""
    try:
        async with asyncio.timeout(PATIENCE):
            await asking
    except Refusal as error:
        return f"{error.status} {error.code}"
    except underseal.Error as error:
        return type(error).__name__
    return "whole"


async def honest_requests(service, clients):
    """Each client is new, so it must connect and verify the node before it asks."""

    async def ask():
        async with asyncio.timeout(PATIENCE), sdk(service) as client:
            await ask_sdk(client, Prompt(stream=True))
            await ask_sdk(client, Prompt(stream=False))

    for _ in range(clients):  # On a loop that the test's crowd does not keep busy.
        await asyncio.to_thread(asyncio.run, ask())


async def a_few_at_once(jobs, at_once=32):
    """Thousands of handshakes at one moment would only measure the test's own patience."""
    room = asyncio.Semaphore(at_once)

    async def run(job):
        async with room:
            return await job

    return await asyncio.gather(*map(run, jobs))
