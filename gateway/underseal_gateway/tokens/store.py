"""What a store of spent tokens does.

Rows are grouped by a digest of the log's key and the challenge (`scope`), so services can share a
store. A key whose rows are dropped is marked retired for ever in the same step. Otherwise a gateway
whose manifest lags, or a manifest that brings the key back, would honour its tokens a second time.
"""

from enum import IntEnum
from typing import Protocol

from underseal_core.protocol.token_keys import TokenKey


class TokenState(IntEnum):
    FRESH = 1
    SPENT = 0
    RETIRED = -1


class Store(Protocol):
    """Remembers spent tokens. Each method raises `StateError` unless it is sure of its result."""

    async def start(self) -> None: ...

    async def spend(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState: ...

    async def peek(self, scope: bytes, key: TokenKey, digest: bytes) -> TokenState:
        """Returns what `spend` would, and writes nothing."""

    async def retire(self, scope: bytes, below: int) -> None:
        """Retires the keys with a lower serial. A newer key is never touched."""

    async def close(self) -> None: ...
