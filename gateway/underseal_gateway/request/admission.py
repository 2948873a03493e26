"""Whether the node takes a checked prompt. All that can refuse it comes before its token goes."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from underseal_core import bhttp, cover
from underseal_core.errors import Refusal
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol.constants import NO_QUEUE, QUEUE_FIELD, Code
from underseal_gateway.backends.routing import Upstream
from underseal_gateway.node import GatewayNode
from underseal_gateway.request.fitting.responses import filter_for
from underseal_gateway.request.memory import Share
from underseal_gateway.request.model_answer import ModelAnswer
from underseal_gateway.tokens import redeemer
from underseal_net.upstream.pool import Response


class Prompt(NamedTuple):
    """All that is kept of a checked request. Parsed, it can be forty times as large."""

    path: str
    model: str
    stream: bool
    fields: bhttp.Fields
    body: bytes


class Admission:
    def __init__(self, node: GatewayNode) -> None:
        self.draining = False
        self._node = node
        self._under_way = 0
        self._quiet = asyncio.Event()

    async def drain(self, seconds: float) -> None:
        """Takes no more prompts, and waits so long for those that it has taken."""
        self.draining = True
        if self._under_way:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._quiet.wait(), seconds)

    async def admit(
        self, prompt: Prompt, fields: bhttp.Fields, key: GatewayKey, share: Share, held: ExitStack
    ) -> ModelAnswer:
        """Accepts a prompt or raises `Refusal`. What it takes is given back when `held` closes."""
        node, asked = self._node, dict(fields)
        if self.draining:
            raise Refusal(503, Code.DRAINING, "the node is stopping, and did not run this request")
        held.enter_context(self._counted())
        node.keys.require(key)
        token = node.redeemer and redeemer.verified(
            asked.get("authorization"), node.log.manifest.tokens
        )
        upstream = await self._ready(prompt.model, key)
        slots = node.backends.slots[prompt.model]
        turn = slots.join(queue=asked.get(QUEUE_FIELD) != NO_QUEUE)
        leave = partial(slots.leave, turn)
        held.callback(leave)
        queued = not turn.done()
        if node.redeemer and token:
            await node.redeemer.spend(token)

        async def post() -> Response:
            await turn
            # After a wait in the queue, what was checked before it is no longer known.
            server = await self._ready(prompt.model, key) if queued else upstream
            return await server.post(prompt.path, prompt.fields, prompt.body)

        model = node.models[prompt.model]
        rate = model.tokens_per_second or cover.DEFAULT_RATE
        new_filter = filter_for(model, prompt.path)
        answer = ModelAnswer(post, prompt.path, prompt.stream, share, leave, rate, new_filter)
        return held.enter_context(answer)

    async def _ready(self, model: str, key: GatewayKey) -> Upstream:
        upstream = await self._node.backends.verified(model)
        await upstream.reach()
        # If that check found another backend, the keys that stood for the old one have gone.
        self._node.keys.require(key)
        return upstream

    @contextmanager
    def _counted(self) -> Iterator[None]:
        self._under_way += 1
        try:
            yield
        finally:
            self._under_way -= 1
            if self.draining and not self._under_way:
                self._quiet.set()
