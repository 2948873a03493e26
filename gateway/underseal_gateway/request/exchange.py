"""One opened request, from its checks to the model. Its answer is sealed."""

import asyncio
import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from aiohttp import web

from underseal_core import bhttp, cover, minimal
from underseal_core.cover.padding import size_class
from underseal_core.errors import Refusal
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol import cache, challenge, parcel
from underseal_core.protocol.constants import LOG_PREFIX, NO_QUEUE, QUEUE_FIELD
from underseal_core.tokens.headers import www_authenticate
from underseal_gateway.backends.slots import Busy
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.admission import Admission, Held, give_back
from underseal_gateway.request.fitting import for_server, may_compile
from underseal_gateway.request.inner import InnerRequest
from underseal_gateway.request.memory import Share
from underseal_gateway.request.model_answer import ModelAnswer
from underseal_gateway.request.posting import Prompt
from underseal_gateway.request.reply import SealedReply
from underseal_gateway.tokens import redeemer
from underseal_net import server

# Checking a request on the loop would cost every covered stream its ticks, if it is large, has many
# values or has something to compile. Large ones share one thread, with one job for each, so that
# only one at a time swells into Python objects. Short ones have another, and do not wait for them.
LARGE = 128 << 10
MANY = 1000  # Commas, which bound the values.
_CHECKER = ThreadPoolExecutor(1, thread_name_prefix="check")
_SHORT_CHECKER = ThreadPoolExecutor(1, thread_name_prefix="check-short")
_JSON, _BYTES = "application/json", "application/octet-stream"


class InnerExchange:
    def __init__(
        self, node: GatewayNode, admission: Admission, reply: SealedReply, share: Share
    ) -> None:
        self._node = node
        self._admission = admission
        self._reply = reply
        self._share = share
        self._content = b""

    async def serve(self, key: GatewayKey, inner: InnerRequest) -> web.StreamResponse:
        node, reply, path = self._node, self._reply, inner.head.path if inner.head else ""
        try:
            head, self._content = inner.finish()
            if key is challenge.KEY:
                nonce, brief = challenge.read(head, self._content)
                evidence = await node.challenges.answer(nonce)
                return reply.unpadded(_BYTES, parcel.pack(evidence, brief=brief))
            if head.method == "GET" and path.startswith(LOG_PREFIX):
                file = await node.log.file(path.removeprefix(LOG_PREFIX))
                self._share.take(len(file))  # A roster can be large.
                return reply.whole(200, _BYTES, file)
            if (head.method, path) == ("DELETE", cache.PATH):
                node.leases.end(cache.read(dict(head.fields).get(cache.FIELD, "")))
                return reply.whole(200, _BYTES, b"")
            if withdrawn := node.withdrawn():
                raise withdrawn

            mode = cover.requested_mode(head.fields)
            if mode is not None and not reply.chunked:
                raise Refusal(400, "unknown_cover", "cover needs a chunked request")
            if head.method != "POST":
                call = minimal.parse(head.method, head.path, head.fields, self._content)
                if isinstance(call, minimal.Listing):
                    return reply.whole(200, _JSON, minimal.listing(call.path, node.models.values()))
            held: Held = []
            try:
                if mode is not None:
                    return await reply.covered(self._accept(head, key, held), path, mode)
                answer = await self._accept(head, key, held)
                if answer.stream and reply.chunked:
                    return await reply.streamed(answer)
                content = await answer.whole()
                return reply.whole(answer.status, answer.content_type, content, *answer.fields)
            finally:
                give_back(held)
        except Busy as busy:
            return reply.refuse(path, busy, (QUEUE_FIELD, str(busy.queue)))
        except Refusal as refusal:
            if refusal.status == 426:  # An old client names only a status that comes in the clear.
                return server.problem(refusal)
            if refusal.status == 401 and (keys := node.log.manifest.tokens):
                # This is how a standard Privacy Pass client learns the challenge.
                offer = www_authenticate(keys.challenge, keys.current(int(time.time())).spki)
                return reply.refuse(path, refusal, ("www-authenticate", offer))
            return reply.refuse(path, refusal)

    async def _accept(self, head: bhttp.RequestHead, key: GatewayKey, held: Held) -> ModelAnswer:
        node, fields, token = self._node, dict(head.fields), None
        if node.redeemer:  # First, so that nobody without an account can keep the checkers busy.
            token = redeemer.verified(fields.get("authorization"), node.log.manifest.tokens)
        prompt, queue = await self._check(head, token), fields.get(QUEUE_FIELD) != NO_QUEUE
        # Checking can shrink or swell it. The room that is left must not tell the exact size.
        self._share.resize(size_class(prompt.fitted.size))
        return await self._admission.admit(prompt, token, key, self._share, held, queue=queue)

    async def _check(self, head: bhttp.RequestHead, token: redeemer.Token | None) -> Prompt:
        try:
            if _looks_light(self._content):
                call = self._parsed(head)
                if not may_compile(call.document):
                    return self._checked(head, call)
                del call
            checker = _CHECKER if len(self._content) > LARGE else _SHORT_CHECKER
            paid = self._node.redeemer
            with paid.repeats.checking(token.digest) if paid and token else nullcontext():
                return await asyncio.wrap_future(checker.submit(self._checked_apart, head))
        finally:
            self._content = b""  # Or the thread's queue would keep it after a hang-up.

    def _checked_apart(self, head: bhttp.RequestHead) -> Prompt:
        if paused := len(self._content) > LARGE and gc.isenabled():
            gc.disable()  # To walk the parsed request would stop the loop too, and free nothing.
        try:
            return self._checked(head, self._parsed(head))
        except Refusal as refusal:
            # Its traceback holds the parsed request, and would outlast this job.
            bare = copy.copy(refusal)
        finally:
            if paused:
                gc.enable()
        raise bare

    def _parsed(self, head: bhttp.RequestHead) -> minimal.Call:
        call = minimal.parse(head.method, head.path, head.fields, self._content)
        assert not isinstance(call, minimal.Listing)  # No POST is one.
        return call

    def _checked(self, head: bhttp.RequestHead, call: minimal.Call) -> Prompt:
        models, tokens = self._node.models, self._node.config.tokens
        self._content = b""
        if call.model not in models:
            message = f"this node serves no such model; it has {', '.join(models)}"
            raise Refusal(404, "model_not_found", message)
        model, asked = models[call.model], dict(head.fields).get(cache.FIELD)
        handle = cache.read(asked) if asked and cache.is_kept(model, call.path) else None
        most = self._node.prompt_bytes[call.model]
        fitted = for_server(call, model, tokens, leased=handle is not None, prompt_bytes=most)
        return Prompt(call.path, call.model, call.stream, fitted, handle)


def _looks_light(content: bytes) -> bool:
    """Whether to parse it on the loop. One that shows its tools would only be parsed twice."""
    return len(content) <= LARGE and b'"tools":' not in content and content.count(b",") <= MANY
