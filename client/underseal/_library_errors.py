"""Makes our errors members of another library's tree too, so that an app's handlers still fit."""

import sys
from functools import cache
from types import ModuleType
from typing import Any, cast

from underseal_core.errors import Error, FormatError, NetworkError, Timeout


def error_bases(http: ModuleType, request: Any) -> dict[str, type]:
    """Returns the error classes of the official SDK that made a request, or else those of `http`.

    An SDK retries an error that is not its own, and then reports a bare "Connection error".
    """
    vendor = "Anthropic" if "anthropic-version" in request.headers else "OpenAI"
    if "x-stainless-lang" in request.headers and (sdk := sys.modules.get(vendor.lower())):
        other = getattr(sdk, f"{vendor}Error")
        return {"timeout": sdk.APITimeoutError, "broken": sdk.APIConnectionError, "other": other}
    return {"timeout": http.ReadTimeout, "broken": http.NetworkError, "other": Exception}


def as_library_error(
    error: Error, request: object, *, timeout: type, broken: type, other: type
) -> Exception:
    if isinstance(error, Timeout):
        other = timeout
    elif isinstance(error, NetworkError | FormatError):
        other = broken
    both: Any = _blank(cast(type, type(error)), other, error.args)
    vars(both).update(vars(error))
    both.message, both.request, both.body = str(error), request, None
    return cast(Exception, both)


def _blank(ours: type, theirs: type, args: tuple[object, ...]) -> Error:
    kind = _joint_class(ours, theirs)
    return kind.__new__(kind, *args)


@cache
def _joint_class(ours: type, theirs: type) -> type[Error]:
    def reduce(error: Any) -> object:
        """Pickles the error for a worker pool, by its bases and without the request's prompt."""
        request = error.request
        bare = type(request)(request.method, request.url.copy_with(userinfo=b"", query=None))
        state = {name: bare if value is request else value for name, value in vars(error).items()}
        return _blank, (ours, theirs, error.args), state

    return type(ours.__name__, (ours, theirs), {"__module__": "underseal", "__reduce__": reduce})
