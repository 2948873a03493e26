"""Whether the node takes a checked prompt. All that can refuse it comes before its token goes."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from underseal_core import cover
from underseal_core.errors import Refusal
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol.constants import Code
from underseal_gateway.backends.routing import Upstream
from underseal_gateway.backends.slots import Slots, Turn
from underseal_gateway.backends.waits import Waits
from underseal_gateway.node import GatewayNode
from underseal_gateway.request import model_answer
from underseal_gateway.request.fitting.responses import filter_for
from underseal_gateway.request.memory import Share
from underseal_gateway.request.model_answer import ModelAnswer
from underseal_gateway.request.posting import Posting, Prompt
from underseal_gateway.tokens.redeemer import Token
from underseal_net.upstream.pool import Response

Held = list[Callable[[], None]]  # How to give back each thing that a prompt has taken.

MAX_LAG = 30  # Seconds in all that an answer may wait for its reader, if others need its slot.
MIN_LAG = 2  # A request's answers share those seconds, but it always has these.


@dataclass
class _Lag:
    """How long a prompt that has a slot has waited for its reader."""

    slots: Slots
    share: Share
    most: float
    seconds: int = 0


def give_back(held: Held) -> None:
    """Gives back all of it, last first, even if a step fails. An `ExitStack` costs far more."""
    if held:
        try:
            held.pop()()
        finally:
            give_back(held)


class Admission:
    def __init__(self, node: GatewayNode) -> None:
        self.draining = False
        self._node = node
        self._under_way = 0
        self._quiet = asyncio.Event()
        self._unanswered = Waits()
        self._lags: dict[Turn, _Lag] = {}

    async def maintain(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._unanswered.end(after=model_answer.MAX_SILENCE)
            self._cut_slow_readers()

    def _cut_slow_readers(self) -> None:
        """Without this, one token could hold a slot for hours, by reading a few bytes at a time."""
        for lag in [lag for lag in self._lags.values() if lag.share.unfinished]:
            lag.seconds += 1
            if lag.seconds > lag.most and lag.slots.waiting:
                lag.share.displace()

    async def drain(self, seconds: float) -> None:
        """Takes no more prompts, and waits so long for those that it has taken."""
        self.draining = True
        if self._under_way:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._quiet.wait(), seconds)

    async def admit(
        self,
        prompt: Prompt,
        token: Token | None,
        key: GatewayKey,
        share: Share,
        held: Held,
        *,
        queue: bool,
    ) -> ModelAnswer:
        """Accepts a prompt or raises `Refusal`. It adds what it takes to `held`."""
        node = self._node
        if self.draining:
            raise Refusal(503, Code.DRAINING, "the node is stopping, and did not run this request")
        self._under_way += 1
        held.append(self._count_out)
        node.keys.require(key)
        upstream = await self._ready(prompt.model, key)
        slots = node.backends.slots[prompt.model]
        turn = slots.join(queue=queue)
        posting: Posting | None = None

        def leave() -> None:
            if posting:  # First, so that the next in the queue finds its slot free.
                posting.leave()
            slots.leave(turn)
            self._lags.pop(turn, None)

        self._lags[turn] = _Lag(slots, share, max(MAX_LAG / prompt.fitted.answers, MIN_LAG))
        held.append(leave)
        queued = not turn.done()
        if node.redeemer and token:
            await node.redeemer.spend(token)
        slots.widen(turn, prompt.fitted.answers)  # Only now, or a spent token could fill the node.

        lease = None
        if prompt.handle:  # Only now, so that a lease costs a token where prompts do.
            lease = node.leases.begin_turn(prompt.handle, partial(node.keys.has, key))
            held.append(partial(node.leases.end_turn, lease))
        path, model, stream = prompt[:3]
        posting = Posting(prompt, lease, node.backends.seats.get(model))

        async def post() -> Response:
            await turn
            # After a wait in the queue, what was checked before it is no longer known.
            return await posting.post(await self._ready(model, key) if queued else upstream)

        rate = node.models[model].tokens_per_second or cover.DEFAULT_RATE
        new_filter = filter_for(node.models[model], path, prompt.fitted.presented)
        answer = ModelAnswer(
            lambda: self._unanswered.wait_for(post()),
            path,
            stream,
            share,
            prompt.fitted.kept,
            leave,
            rate,
            new_filter,
        )
        held.append(answer.close)
        return answer

    async def _ready(self, model: str, key: GatewayKey) -> Upstream:
        upstream = await self._node.backends.verified(model)
        await upstream.reach()
        # If that check found another backend, the keys that stood for the old one have gone.
        self._node.keys.require(key)
        return upstream

    def _count_out(self) -> None:
        self._under_way -= 1
        if self.draining and not self._under_way:
            self._quiet.set()
