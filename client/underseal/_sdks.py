"""The official OpenAI and Anthropic clients, over the sealed transport."""

from importlib import import_module
from typing import TYPE_CHECKING, Any, Unpack, cast

from underseal._options import Options, ServicePath
from underseal._transport import BASE_URL, Sessions, client_settings
from underseal_core.errors import ConfigError

if TYPE_CHECKING:
    from anthropic import Anthropic, AsyncAnthropic
    from openai import AsyncOpenAI, OpenAI

_SETTINGS: dict[str, dict[str, Any]] = {
    "openai": {"base_url": f"{BASE_URL}/v1"},
    # Left on, an environment variable could make its tracing export prompts.
    "anthropic": {"base_url": BASE_URL, "open_telemetry": False},
}


def openai_client(service: ServicePath, **options: Unpack[Options]) -> "OpenAI":
    return cast("OpenAI", _client("openai", "OpenAI", service, options))


def async_openai_client(service: ServicePath, **options: Unpack[Options]) -> "AsyncOpenAI":
    return cast("AsyncOpenAI", _client("openai", "AsyncOpenAI", service, options))


def anthropic_client(service: ServicePath, **options: Unpack[Options]) -> "Anthropic":
    return cast("Anthropic", _client("anthropic", "Anthropic", service, options))


def async_anthropic_client(service: ServicePath, **options: Unpack[Options]) -> "AsyncAnthropic":
    return cast("AsyncAnthropic", _client("anthropic", "AsyncAnthropic", service, options))


def _client(package: str, name: str, service: ServicePath, options: Options) -> object:
    try:
        sdk, http = import_module(package), import_module("httpx2")
    except ModuleNotFoundError:
        raise ConfigError(f"this needs the official SDK: pip install --upgrade {package}") from None
    blocking = not name.startswith("Async")
    sessions = Sessions(service, options, blocking=blocking)
    base = getattr(sdk, f"{name.removeprefix('Async')}Error")
    # An error that is not the SDK's own would come out as a bare "Connection error".
    errors = {"timeout": sdk.APITimeoutError, "broken": sdk.APIConnectionError, "other": base}
    settings = client_settings(http, sessions, errors)
    return getattr(sdk, name)(
        # Without a key of its own, the SDK takes the user's real one from the environment.
        api_key="underseal",
        # The transport retries by itself, and knows when that could run a prompt twice.
        max_retries=0,
        http_client=(http.Client if blocking else http.AsyncClient)(**settings),
        **_SETTINGS[package],
    )
