"""The page at `/metrics`. It is written once a minute, and asking for it changes nothing."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator

from underseal_gateway.monitoring import noise
from underseal_gateway.monitoring.vitals import Trouble, Vitals
from underseal_gateway.node import GatewayNode
from underseal_net.server.metrics import metric

PERIOD = 60.0

# A refusal is counted by its code if that tells of the node or of tokens. All that tell of a
# request's content count as one, so that no number of them shows which rule a user broke.
_CODES = """
    backend_failed backend_timeout backend_unverified bad_encapsulation busy draining
    model_down no_quote overloaded replayed stale_key token_invalid token_required
    token_spent tokens_unavailable unknown_relay withdrawn
""".split()  # noqa: SIM905
ANSWERED, CHALLENGE, MODEL_ERROR, OTHER = "answered", "challenge", "model_error", "other_refusal"
OUTCOMES = (ANSWERED, CHALLENGE, MODEL_ERROR, *_CODES, OTHER)


class Metrics:
    def __init__(self, node: GatewayNode, vitals: Vitals, draining: Callable[[], bool]) -> None:
        self._node = node
        self._vitals = vitals
        self._draining = draining
        self._started = time.time()  # Not rounded, or two starts in a second would count as one.
        self._outcomes = dict.fromkeys(OUTCOMES, 0)
        self._shown = {outcome: noise.Count() for outcome in OUTCOMES}
        self._queued = noise.Count()
        self._page = b""

    def count(self, outcome: str) -> None:
        self._outcomes[outcome if outcome in self._outcomes else OTHER] += 1

    async def page(self) -> bytes:
        if not self._page:
            troubles = await self._vitals.troubles(draining=self._draining())
            self._page = self._page or self._write(troubles)
        return self._page

    async def maintain(self) -> None:
        while True:
            await asyncio.sleep(PERIOD)
            await self.refresh()

    async def refresh(self) -> None:
        self._page = self._write(await self._vitals.troubles(draining=self._draining()))

    def _write(self, troubles: list[Trouble]) -> bytes:
        return "".join([*self._of_requests(), *self._of_the_node(troubles)]).encode()

    def _of_requests(self) -> Iterator[str]:
        """Yields all that a request can change. Every value here must go through `noise`."""
        servers = set(self._node.backends.slots.values())
        yield metric(
            "underseal_gateway_requests_total",
            "Requests by outcome, with noise.",
            {name: shown.show(self._outcomes[name]) for name, shown in self._shown.items()},
            "outcome",
        )
        queued = self._queued.show(sum(slots.queued for slots in servers))
        yield metric(
            "underseal_gateway_prompts_queued_total",
            "Prompts that had to wait, with noise.",
            queued,
        )
        running = noise.level(sum(len(slots.running) for slots in servers))
        yield metric(
            "underseal_gateway_prompts_running", "Prompts that hold a slot, with noise.", running
        )
        waiting = noise.level(sum(len(slots.waiting) for slots in servers))
        yield metric(
            "underseal_gateway_prompts_waiting", "Prompts in a queue, with noise.", waiting
        )

    def _of_the_node(self, troubles: list[Trouble]) -> Iterator[str]:
        node, vitals = self._node, self._vitals
        state = {trouble.value: trouble in troubles for trouble in Trouble}
        yield metric(
            "underseal_gateway_trouble",
            "1 for each reason that would stop a prompt.",
            state,
            "reason",
        )
        yield metric(
            "underseal_gateway_model_up",
            "1 if it passed its last check.",
            node.backends.up(),
            "model",
        )
        parallel = sum(slots.parallel for slots in set(node.backends.slots.values()))
        yield metric("underseal_gateway_slots", "Prompts that can run at once.", parallel)
        seconds = vitals.quote_seconds
        coarse = None if seconds is None else 2 ** math.ceil(math.log2(max(seconds, 0.25)))
        yield metric(
            "underseal_gateway_quote_seconds",
            "The last scheduled quote's time, rounded up.",
            coarse,
        )
        ends = {
            "release": node.withdrawal.release_expires,
            "certificate": node.hop.expires,
            **vitals.expiries,
            "backend_evidence": node.backends.evidence_expires(),
        }
        known = {what: end for what, end in ends.items() if end is not None}
        yield metric(
            "underseal_gateway_expiry_timestamp_seconds", "When each thing expires.", known, "what"
        )
        cosigned = vitals.cosigned()
        yield metric(
            "underseal_gateway_cosigned_timestamp_seconds",
            "The checkpoint's last cosignature.",
            cosigned,
        )
        yield metric(
            "underseal_gateway_start_timestamp_seconds", "When this run began.", self._started
        )
