"""The Privacy Pass keys and challenge that a manifest publishes."""

from typing import Annotated

from msgspec import Meta

from underseal_core.schema import Record, Time


class TokenKey(Record):
    spki: bytes
    not_before: Time


class TokenKeys(Record):
    challenge: bytes  # The one TokenChallenge, the same for everyone.
    keys: Annotated[tuple[TokenKey, ...], Meta(min_length=1, max_length=2)]  # Newest first.
