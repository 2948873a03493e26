"""Which of llama.cpp's slots each prompt runs in, and erasing the slot afterwards.

A slot keeps its last prompt, and how fast it reads the next tells how much of the two is alike.
So it may reuse what it holds only if nothing but one lease has used it since it was erased.

The server itself places some requests, called strays here: Messages, embeddings, and those with
several answers. After one, nothing is known of any slot.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import msgspec

from underseal_core.errors import NetworkError, TooLarge
from underseal_core.schema import to_json
from underseal_gateway.backends.failure import model_down
from underseal_gateway.backends.health import PROBE_TIME
from underseal_gateway.backends.leases import Lease
from underseal_net.upstream.pool import Pool

INTERVAL = 1.0
SETTLE = 10.0  # How long after a hang-up its request could still reach a slot.
_JSON = (("content-type", "application/json"),)


@dataclass(eq=False)
class Slot:
    number: int
    owner: Lease | None = None
    taken: bool = False
    dirty: bool = False  # It may hold a prompt.
    erasing: bool = False
    unsure_until: float = 0.0


@dataclass(eq=False)
class Seat:
    """One prompt's place. A stray has no slot."""

    slot: Slot | None
    lease: Lease | None = None
    warm: bool = False  # It may reuse what the slot holds.
    alone: bool = False  # Nothing else can have reached the slot since it was taken.
    embedding: bool = False  # It has the whole server.
    begun: asyncio.Event = field(default_factory=asyncio.Event)


class _Properties(msgspec.Struct):
    total_slots: int


class Seats:
    def __init__(self, url: str, clock: Callable[[], float] = time.monotonic) -> None:
        self.slots: list[Slot] = []
        self._pool = Pool(url)
        self._clock = clock
        self._taken: set[Seat] = set()
        self._counted = False
        self._pooled = False  # The server embeds or ranks, so it may not be able to write.
        self._embedding = asyncio.Lock()

    async def count(self) -> None:
        """Asks the server how many slots it has, since it takes a slot's number modulo that."""
        with suppress(msgspec.DecodeError):
            if not self._counted and (answer := await self._ask("GET", "/props", b"", PROBE_TIME)):
                total = msgspec.json.decode(answer, type=_Properties).total_slots
                self.slots = [Slot(number) for number in range(total)]
                self._counted = True

    def take(self, lease: Lease | None, *, placeable: bool) -> Seat:
        free = [slot for slot in self.slots if not slot.taken] if placeable else []
        if not free:
            for other in self._taken:
                other.alone = False
            for each in self.slots:
                each.owner, each.dirty = None, True
            seat = Seat(None)
        else:
            slot = min(free, key=lambda slot: _worth(slot, lease))
            warm = lease is not None and slot.owner is lease and not lease.ended
            alone = self._clock() >= slot.unsure_until and not self._straying()
            seat = Seat(slot, lease, warm, alone)
            slot.taken, slot.dirty, slot.owner = True, True, None
        self._taken.add(seat)
        return seat

    async def wait(self, seat: Seat) -> None:
        """Erases a slot for its new lease, or holds a stray back while a warm prompt travels."""
        if seat.slot is None:
            for other in [other for other in self._taken if other.warm]:
                await other.begun.wait()
        elif seat.lease and seat.alone and not seat.warm:
            seat.warm = await self._erase(seat.slot) and seat.alone

    async def clear(self, seat: Seat) -> None:
        """Gives a request for embeddings the whole server, with every slot erased.

        A model that pools its last token reuses what a slot holds, whatever it is told, and both
        the time and the vector's last bits show that.
        """
        await self._embedding.acquire()
        seat.embedding = True
        await self.count()
        if self.slots and not await self._overwrite() and self._pooled:
            raise model_down()

    def leave(self, seat: Seat, status: int, *, pooled: bool) -> None:
        """Frees a seat. `status` is 0 if no answer began. A second call does nothing."""
        if seat not in self._taken:
            return
        self._taken.remove(seat)
        seat.begun.set()
        if seat.embedding:
            self._embedding.release()
        self._pooled |= pooled and status == 200
        if seat.slot is None or not status:
            for slot in [seat.slot] if seat.slot else self.slots:
                slot.unsure_until, slot.dirty = self._clock() + SETTLE, True
        if seat.slot:
            seat.slot.taken = False
            if seat.alone and seat.warm and status:
                seat.slot.owner = seat.lease

    async def maintain(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            await self.count()
            await self.erase()

    async def erase(self) -> None:
        """Erases each prompt that no lease keeps."""
        if self._pooled:
            await self._erase_all()
            return
        for slot in self.slots:
            if slot.owner and slot.owner.ended:
                slot.owner = None
            if slot.dirty and not (slot.taken or slot.owner or self._straying()):
                slot.dirty, slot.erasing = self._clock() < slot.unsure_until, True
                done = await self._erase(slot)
                slot.dirty, slot.erasing = slot.dirty or not done, False

    def close(self) -> None:
        self._pool.close()

    async def _erase(self, slot: Slot) -> bool:
        """Runs one token in a slot. The server's own `erase` comes only with `save` to a file."""
        asked = {"prompt": [0], "n_predict": 0, "id_slot": slot.number, "cache_prompt": False}
        return bool(await self._ask("POST", "/completion", to_json(asked)))

    async def _erase_all(self) -> None:
        if self._taken or not any(slot.dirty for slot in self.slots):
            return
        for slot in self.slots:
            slot.owner, slot.dirty = None, self._clock() < slot.unsure_until
        async with self._embedding:
            if not await self._overwrite():
                self.slots[0].dirty = True

    async def _overwrite(self) -> bool:
        """Sends an idle server as many inputs as it has slots, which it gives one to each."""
        inputs = to_json({"input": ["a"] * len(self.slots)})
        return bool(await self._ask("POST", "/embedding", inputs))

    def _straying(self) -> bool:
        return any(seat.slot is None for seat in self._taken)

    async def _ask(self, method: str, path: str, body: bytes, patience: float = 60) -> bytes | None:
        with suppress(NetworkError, TooLarge, TimeoutError):
            async with asyncio.timeout(patience):
                response = await self._pool.request(method, path, _JSON, body, resend=True)
                answer = await response.read_all(16 << 20)
                return answer if response.status == 200 else None
        return None


def _worth(slot: Slot, lease: Lease | None) -> tuple[int, float]:
    """Orders the slots for a prompt: its lease's own, then unused ones, then others' leases."""
    if (owner := slot.owner) is None or owner.ended:
        return 1, slot.erasing
    return 0 if owner is lease else 2 if owner.turns == 1 else 3, owner.used
