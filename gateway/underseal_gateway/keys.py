"""The gateway's HPKE keys, which exist only in memory, and what each has already opened."""

import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

from underseal_core import challenge, hpke, keyconfig
from underseal_core.errors import Refusal
from underseal_core.keyconfig import GatewayKey
from underseal_core.protocol import STALE_KEY

ROTATE_AFTER = 30 * 60
LIFETIME = 45 * 60  # The rest is the overlap, and the room for a client's fast clock.
MAX_REMEMBERED = 100_000

# Standard clients tend to take the first that they know.
_KEMS = (hpke.X25519, hpke.P256, hpke.XWING)


def stale_key() -> Refusal:
    return Refusal(503, STALE_KEY, "the node replaced its keys; verify it again and resend")


@dataclass
class Generation:
    """One key for each KEM, made and dropped together."""

    keys: dict[int, GatewayKey]
    configs: bytes
    born: float
    expires: int
    seen: set[bytes] = field(default_factory=set)


class Keys:
    # Age is monotonic time, because the host sets the wall clock.
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_id = secrets.randbelow(255)
        self.live: list[Generation] = []  # Newest first, and two at most.
        self.by_id: dict[int, GatewayKey] = {}
        self.epoch = 0  # Counts replacements, which requests under way must notice too.
        self.replace()

    def replace(self) -> None:
        """New keys with no overlap: nothing sealed so far will be served."""
        self.epoch += 1
        self._keep([self._generate()])

    def age(self) -> None:
        live = [old for old in self.live if self._clock() - old.born < LIFETIME]
        if not live or self._clock() - live[0].born >= ROTATE_AFTER:
            live = [self._generate(), *live[:1]]
        self._keep(live)

    def admit_once(self, key: GatewayKey, enc: bytes) -> None:
        """Refuses a request that was opened before. A key never outlives its memory of them."""
        generation = next((g for g in self.live if g.keys.get(key.config.key_id) is key), None)
        if generation is None:
            raise stale_key()
        mark = sha256(enc).digest()[:16]
        if mark in generation.seen:
            raise Refusal(400, "replayed", "this sealed request was already received")
        if len(generation.seen) >= MAX_REMEMBERED:  # Only the older one can be this full.
            self._keep(self.live[:1])
            raise stale_key()
        generation.seen.add(mark)
        if generation is self.live[0] and len(generation.seen) >= MAX_REMEMBERED // 2:
            self._keep([self._generate(), generation])

    def _generate(self) -> Generation:
        keys = {}
        for kem_id in _KEMS:
            self._last_id = self._last_id % 255 + 1  # Never the challenge key's 0.
            keys[self._last_id] = GatewayKey.generate(self._last_id, kem_id)
        configs = keyconfig.encode_list([key.config for key in keys.values()])
        return Generation(keys, configs, self._clock(), int(time.time()) + LIFETIME)

    def _keep(self, live: list[Generation]) -> None:
        self.live = live
        self.by_id = {challenge.KEY_ID: challenge.KEY}
        for generation in live:
            self.by_id |= generation.keys
