"""Private inference that a device can verify."""

from underseal.clients import AsyncClient, Client
from underseal.report import Report
from underseal.sdks import (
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
