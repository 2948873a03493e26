"""The gateway's HPKE keys, which exist only in memory, and what each has already opened."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from underseal_core.errors import Refusal
from underseal_core.ohttp import hpke, keyconfig
from underseal_core.ohttp.keyconfig import GatewayKey
from underseal_core.protocol import challenge
from underseal_core.protocol.constants import Code
from underseal_gateway.evidence.seen import SeenRequests

ROTATE_AFTER = 30 * 60
LIFETIME = 45 * 60  # The rest is the overlap, and the room for a client's fast clock.
# It takes over 12,000 requests a second to reach this in a key's life, which is more than a gateway
# can open. It bounds memory on a machine that proves that wrong, or whose host stops the clock.
MAX_REMEMBERED = 1 << 25

# Standard clients tend to take the first that they know.
_KEMS = (hpke.X25519, hpke.P256, hpke.XWING)


@dataclass
class Generation:
    """One key for each KEM, made and dropped together."""

    keys: dict[int, GatewayKey]
    configs: bytes
    born: float
    expires: int
    seen: SeenRequests = field(default_factory=SeenRequests)


class Keys:
    # Age is monotonic time, because the host sets the wall clock.
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.live: list[Generation] = []  # Newest first, and two at most.
        self.by_id: dict[int, GatewayKey] = {}
        self.replace()

    def replace(self) -> None:
        """Replaces the keys with no overlap, so that nothing sealed so far will be served."""
        self._keep([self._generate([])])

    def age(self) -> None:
        live = [
            old
            for old in self.live
            if self._clock() - old.born < LIFETIME and len(old.seen) < MAX_REMEMBERED
        ]
        if not live or self._clock() - live[0].born >= ROTATE_AFTER:
            live = [self._generate(live[:1]), *live[:1]]
        self._keep(live)

    def has(self, key: GatewayKey) -> bool:
        return self.by_id.get(key.config.key_id) is key

    def require(self, key: GatewayKey) -> Generation:
        """Returns the key's generation, or refuses a request whose key has gone since it began."""
        for generation in self.live:
            if generation.keys.get(key.config.key_id) is key:
                return generation
        raise Refusal(503, Code.STALE_KEY, "the node replaced its keys; verify it again and resend")

    def admit_once(self, key: GatewayKey, enc: bytes) -> None:
        """Refuses a request that was opened before. A key never outlives its memory of them.

        Each KEM binds the bytes of `enc` into its secret, so every form of a request that opens
        has the same `enc`. That is not true of its framing.
        """
        if not self.require(key).seen.add(enc):
            raise Refusal(400, Code.REPLAYED, "this sealed request was already received")

    def _generate(self, kept: list[Generation]) -> Generation:
        """Makes keys under the lowest free identifiers.

        An identifier travels in the clear. If each were new, a host could force new keys for every
        client, and know each by the identifier that it came back with.
        """
        first = 1 + len(_KEMS) * any(1 in old.keys for old in kept)  # The challenge key has 0.
        keys = {n: GatewayKey.generate(n, kem_id) for n, kem_id in enumerate(_KEMS, first)}
        configs = keyconfig.encode_list([key.config for key in keys.values()])
        return Generation(keys, configs, self._clock(), int(time.time()) + LIFETIME)

    def _keep(self, live: list[Generation]) -> None:
        self.live = live
        self.by_id = {challenge.KEY_ID: challenge.KEY}
        for generation in live:
            self.by_id |= generation.keys
