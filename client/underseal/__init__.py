"""Private inference that a device can verify."""

from underseal._client import AsyncClient, Client
from underseal._report import Report
from underseal._sdks import (
    anthropic_client,
    async_anthropic_client,
    async_openai_client,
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
    "openai_client",
]
