"""Private inference that a device can verify."""

from typing import TYPE_CHECKING

from underseal._client import AsyncClient, Client
from underseal._receipt import Receipt, receipt
from underseal._report import Report
from underseal._sdks import (
    anthropic_client,
    async_anthropic_client,
    async_openai_client,
    client_of,
    openai_client,
)
from underseal_core.errors import (
    ConfigError,
    Error,
    FormatError,
    NetworkError,
    QuotaExhausted,
    RelayError,
    StateError,
    Timeout,
    TokenError,
    Truncated,
    VerificationError,
)

__all__ = [
    "AsyncClient",
    "Client",
    "ConfigError",
    "Error",
    "FormatError",
    "NetworkError",
    "QuotaExhausted",
    "Receipt",
    "RelayError",
    "Report",
    "StateError",
    "Timeout",
    "TokenError",
    "Truncated",
    "VerificationError",
    "anthropic_client",
    "async_anthropic_client",
    "async_openai_client",
    "client_of",
    "openai_client",
    "receipt",
]

# These two need httpx2, which is no requirement of ours, so they are loaded when first named.
if TYPE_CHECKING:
    from underseal._httpx2 import AsyncHttpx2Client as AsyncHttpx2Client
    from underseal._httpx2 import Httpx2Client as Httpx2Client
else:

    def __getattr__(name: str) -> type:
        if name not in ("Httpx2Client", "AsyncHttpx2Client"):
            raise AttributeError(f"module 'underseal' has no attribute {name!r}")
        from underseal import _httpx2

        return getattr(_httpx2, name)
