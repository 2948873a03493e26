"""The official OpenAI and Anthropic clients, over the sealed transport."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from inspect import signature
from typing import TYPE_CHECKING, Any, Unpack, cast, overload

import httpx

from underseal._client import AsyncCalls, AsyncClient, BlockingCalls, Client, SealedClient
from underseal._options import Options, ServicePath
from underseal._transport import BASE_URL
from underseal_core.errors import ConfigError, Error

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncOpenAI, OpenAI

_BASE_URLS = {"openai": f"{BASE_URL}/v1", "anthropic": BASE_URL}


def openai_client(service: ServicePath, **options: Unpack[Options]) -> "OpenAI":
    return cast("OpenAI", _client("openai", "OpenAI", service, options))


def async_openai_client(service: ServicePath, **options: Unpack[Options]) -> "AsyncOpenAI":
    return cast("AsyncOpenAI", _client("openai", "AsyncOpenAI", service, options))


def anthropic_client(service: ServicePath, **options: Unpack[Options]) -> "Anthropic":
    return cast("Anthropic", _client("anthropic", "Anthropic", service, options))


def async_anthropic_client(service: ServicePath, **options: Unpack[Options]) -> "AsyncAnthropic":
    return cast("AsyncAnthropic", _client("anthropic", "AsyncAnthropic", service, options))


@overload
def client_of(sdk_client: "OpenAI | Anthropic") -> BlockingCalls: ...
@overload
def client_of(sdk_client: "AsyncOpenAI | AsyncAnthropic") -> AsyncCalls: ...
def client_of(sdk_client: object) -> SealedClient:
    """Returns the sealed client that an SDK's client sends through, for `verify()` and the like."""
    http_client = getattr(sdk_client, "_client", None)
    if not isinstance(http_client, SealedClient):
        raise ConfigError("this SDK client does not send through Underseal, so it seals nothing")
    return http_client


def _client(package: str, name: str, service: ServicePath, options: Options) -> object:
    try:
        sdk = import_module(package)
    except ModuleNotFoundError:
        raise ConfigError(f"this needs the official SDK: pip install {package}") from None
    kind, blocking = getattr(sdk, name), not name.startswith("Async")
    # Left on, an environment variable could make Anthropic's tracing export prompts.
    tracing = {"open_telemetry": False} if "open_telemetry" in signature(kind).parameters else {}
    http_client: type[SealedClient]
    if sdk.Timeout is httpx.Timeout:
        kind, http_client = _raising_ours(kind, blocking), Client if blocking else AsyncClient
    else:
        from underseal._httpx2 import AsyncHttpx2Client, Httpx2Client

        http_client = Httpx2Client if blocking else AsyncHttpx2Client
    return kind(
        base_url=_BASE_URLS[package],
        # Without a key of its own, the SDK takes the user's real one from the environment.
        api_key="underseal",
        # The transport retries by itself, and knows when that could run a prompt twice.
        max_retries=0,
        http_client=http_client(service, **options),
        **tracing,
    )


@cache
def _raising_ours(kind: Any, blocking: bool) -> type:
    """Extends a client of an SDK on httpx, which hides any error behind "Connection error"."""

    def request(*args: Any, **keywords: Any) -> Any:
        with _unwrapping():
            return kind.request(*args, **keywords)

    async def async_request(*args: Any, **keywords: Any) -> Any:
        with _unwrapping():
            return await kind.request(*args, **keywords)

    return type(kind.__name__, (kind,), {"request": request if blocking else async_request})


@contextmanager
def _unwrapping() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, Error):
            raise error.__cause__ from None
        raise
