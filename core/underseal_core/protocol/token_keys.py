"""The Privacy Pass keys and challenge that a manifest publishes, and how they may change.

A key sorts users into those who hold its tokens and those who do not, so keys are few and slow:

    published ──▶ in force ──▶ succeeded ──▶ retired
    nodes learn   clients ask  its tokens    not before its successor has been
    of it         for it       are used up   in force for MIN_LIFETIME
"""

from hashlib import sha256
from typing import Annotated

from msgspec import Meta

from underseal_core.errors import TokenError
from underseal_core.schema import Record, Time

MIN_LIFETIME = 7 * 86400
CLOCK_SKEW = 600


class TokenKey(Record):
    spki: bytes
    not_before: Time
    serial: Annotated[int, Meta(ge=0, lt=1 << 31)] = 0  # Orders keys where no time may be stored.

    @property
    def id(self) -> bytes:
        """RFC 9578's token_key_id."""
        return sha256(self.spki).digest()


class TokenKeys(Record):
    challenge: bytes  # The one TokenChallenge, the same for everyone.
    keys: Annotated[tuple[TokenKey, ...], Meta(min_length=1, max_length=2)]  # Newest first.

    def current(self, now: int) -> TokenKey:
        """The only key that a client asks for: the newest one in force."""
        return self.keys[0] if now >= self.keys[0].not_before else self.keys[-1]

    def assured(self, now: int) -> tuple[TokenKey, ...]:
        """The keys in force that no later manifest can have retired yet, oldest first."""
        current = self.current(now)
        if current != self.keys[-1] and now < self.next_rotation - CLOCK_SKEW:
            return (self.keys[-1], current)
        return (current,)

    @property
    def next_rotation(self) -> int:
        """The earliest time for another key."""
        return self.keys[0].not_before + MIN_LIFETIME


def check(keys: TokenKeys, now: int) -> None:
    """Raises `TokenError` if these keys could not have come from lawful rotation."""
    if len(keys.keys) == 1:
        return
    new, old = keys.keys
    if new.id[-1] == old.id[-1]:
        raise TokenError("the ids of the two token keys end in the same byte")
    _check_follows(old, new, now)


def check_succession(earlier: TokenKeys, later: TokenKeys, now: int, since: int = 0) -> None:
    """Raises `TokenError` unless lawful rotations, any number of them, lead to `later`.

    The publisher writes the keys' times. `since`, when the caller last knew `earlier` to be the
    newest, shows up a key that was dated back.
    """
    check(later, now)
    if later.challenge != earlier.challenge:
        raise TokenError("the token challenge has changed")
    for key in later.keys:
        if key in earlier.keys:
            continue
        if any(key.spki == known.spki for known in earlier.keys):
            raise TokenError("a token key was published again with another time or serial")
        if key.not_before < since - CLOCK_SKEW:
            raise TokenError("a new token key is dated before it was published")
        _check_follows(earlier.keys[0], key, now)
    oldest = later.keys[-1]
    for key in earlier.keys:
        if key not in later.keys and (
            key.serial >= oldest.serial or now + CLOCK_SKEW < oldest.not_before + MIN_LIFETIME
        ):
            raise TokenError("a token key was retired before its tokens could be spent")


def _check_follows(old: TokenKey, new: TokenKey, now: int) -> None:
    if new.serial <= old.serial:
        raise TokenError("the token keys are out of order")
    if min(new.not_before, now + CLOCK_SKEW) < old.not_before + MIN_LIFETIME:
        raise TokenError(f"a token key was replaced within {MIN_LIFETIME // 86400} days")
