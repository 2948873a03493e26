"""The official OpenAI and Anthropic clients, over the sealed transport."""

from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Unpack, cast

from underseal.options import Options, ServicePath
from underseal.transport import BASE_URL, Sessions, client_settings
from underseal_core.errors import ConfigError, Error, FormatError, NetworkError, Timeout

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
    translate = partial(_as_sdk_error, sdk, base)
    settings = client_settings(http, sessions, blocking=blocking, translate=translate)
    return getattr(sdk, name)(
        # Without a key of its own, the SDK takes the user's real one from the environment.
        api_key="underseal",
        # A retry draws a new node, which would let a relay fail prompts until it liked the node.
        max_retries=0,
        http_client=(http.Client if blocking else http.AsyncClient)(**settings),
        **_SETTINGS[package],
    )


def _as_sdk_error(sdk: ModuleType, base: type, error: Error, request: object) -> Exception:
    """The same error, but one of the SDK's too: it then passes through, and old handlers fit."""
    if isinstance(error, Timeout):
        base = sdk.APITimeoutError
    elif isinstance(error, NetworkError | FormatError):
        base = sdk.APIConnectionError
    kind = _both(cast(type, type(error)), base)
    twin = kind.__new__(kind, *error.args)
    vars(twin).update(vars(error), message=str(error), request=request, body=None)
    return twin


@cache
def _both(ours: type, theirs: type) -> type[Error]:
    def reduce(error: Error) -> object:  # Worker pools pickle errors, and this class has no name.
        return ours, error.args

    return type(ours.__name__, (ours, theirs), {"__module__": "underseal", "__reduce__": reduce})
