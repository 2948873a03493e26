"""One opened request, from its checks to the model. Every answer from here on is sealed."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from aiohttp import web

from underseal_core import bhttp, challenge, cover, minimal
from underseal_core.errors import Refusal
from underseal_core.keyconfig import GatewayKey
from underseal_core.protocol import LOG_PREFIX
from underseal_core.schema import to_json
from underseal_core.tokens.headers import www_authenticate
from underseal_gateway.answer import Answer
from underseal_gateway.budget import Share
from underseal_gateway.inner import InnerRequest
from underseal_gateway.keys import stale_key
from underseal_gateway.node import Node
from underseal_gateway.reply import Reply

T = TypeVar("T")

# Checking a larger request on the loop could make every covered stream miss its tick. There is
# one thread for them, so that only one at a time swells into Python objects.
LARGE = 128 << 10
_CHECKER = ThreadPoolExecutor(1, thread_name_prefix="check")
_JSON = "application/json"


class Exchange:
    def __init__(self, node: Node, reply: Reply, share: Share) -> None:
        self._node = node
        self._reply = reply
        self._share = share
        self._large = False

    async def serve(self, key: GatewayKey, enc: bytes, inner: InnerRequest) -> web.StreamResponse:
        node, reply, path = self._node, self._reply, ""
        try:
            head, content = inner.finish()
            path = head.path
            if key is challenge.KEY:
                evidence = await node.challenges.answer(challenge.nonce_of(head, content))
                return reply.whole(200, _JSON, to_json(evidence))
            if head.method == "GET" and path.startswith(LOG_PREFIX):
                tile = await node.log.tile(path.removeprefix(LOG_PREFIX))
                return reply.whole(200, "application/octet-stream", tile)

            mode = cover.requested_mode(head.fields)
            if mode is not None and not reply.chunked:
                raise Refusal(400, "unknown_cover", "cover needs a chunked request")
            self._large = len(content) > LARGE
            call = await self._work(partial(minimal.parse, head.method, path, head.fields, content))
            del content
            if call.model is None:
                return reply.whole(200, _JSON, minimal.listing(call.path, node.models.values()))
            answer, stream = await self._admit(call, head, key, enc), call.stream
            del call  # A stream may last an hour, and has no more need of its prompt.
            with answer:
                if mode is not None:
                    return await reply.covered(answer, mode)
                if stream and reply.chunked:
                    return await reply.streamed(answer)
                content = await answer.whole()
                return reply.whole(answer.status, answer.content_type, content)
        except Refusal as refusal:
            if refusal.status == 401 and (keys := node.log.manifest.tokens):
                # This is how a standard Privacy Pass client learns the challenge.
                offer = www_authenticate(keys.challenge, keys.current(int(time.time())).spki)
                return reply.refuse(path, refusal, ("www-authenticate", offer))
            return reply.refuse(path, refusal)

    async def _admit(
        self, call: minimal.Call, head: bhttp.RequestHead, key: GatewayKey, enc: bytes
    ) -> Answer:
        """Model, fields, token, replay, backend: in that order, and all before any work."""
        node, tokens = self._node, self._node.config.tokens
        model = node.models.get(call.model or "")
        if model is None:
            served = ", ".join(node.models)
            raise Refusal(
                404, "model_not_found", f"this node serves no such model; it has {served}"
            )
        cap = tokens.max_output_tokens if tokens else None
        fields, body = await self._work(partial(call.for_backend, model, cap))

        if node.redeemer and tokens:
            if len(body) > tokens.max_request_bytes:
                limit = tokens.max_request_bytes
                raise Refusal(413, "too_much_work", f"one token buys a request of {limit:,} bytes")
            authorization = dict(head.fields).get("authorization")
            await node.redeemer.redeem(authorization, node.log.manifest.tokens)

        # Only now, or requests that cost nothing could fill the keys' memory and force them out.
        node.keys.admit_once(key, enc)
        epoch = node.keys.epoch
        upstream = await node.backends.verified(model.name)
        # If that check found another backend, the keys that stood for the old one have gone.
        if node.keys.epoch != epoch:
            raise stale_key()
        post = partial(upstream.post, call.path, fields, body)
        return Answer(post, minimal.Call(call.path), self._share)

    async def _work(self, job: Callable[[], T]) -> T:
        if not self._large:
            return job()
        return await asyncio.wrap_future(_CHECKER.submit(job))
