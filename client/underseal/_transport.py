"""The sealed path as a transport, for httpx and for the httpx2 that the official SDKs use.

The two libraries have the same shape but share no classes, so `transports` is given the module.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from underseal._io.blocking import complete
from underseal._library_errors import as_library_error, error_bases
from underseal._options import Options, ServicePath
from underseal._receipt import EXTENSION, Receipt
from underseal_core.errors import ConfigError, Error
from underseal_core.protocol.constants import AUTHORITY

if TYPE_CHECKING:
    from underseal._session.response import NodeAnswer
    from underseal._session.rewritten import RewrittenAnswer
    from underseal._session.session import Session

# A request that somehow missed the sealed transport has nowhere to go, and TLS around it.
BASE_URL = f"https://{AUTHORITY}"


class Sessions:
    """Keeps one session for each process, as a forked child must not share sockets or locks."""

    def __init__(self, path: ServicePath, options: Options, *, blocking: bool) -> None:
        # Cryptography takes longer to import than all the rest, so it waits for the first client.
        from underseal._io.runtime import Blocking, Runtime, Suspending
        from underseal._session.session import Session
        from underseal_core.protocol.service import Service
        from underseal_net.storage.files import load_toml

        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if isinstance(path, str) and ("\n" in path or "://" in path):
            raise ConfigError("give the path of the service file, not its text or an address")
        self.service = load_toml(Path(path), Service)
        self.simulated = self.service.simulated is not None
        runtime: Callable[..., Runtime] = Blocking if blocking else Suspending
        self._new: Callable[[], Session] = lambda: Session(self.service, runtime, options)
        self._by_process = {os.getpid(): self._new()}

    def current(self) -> "Session":
        pid = os.getpid()
        return self._by_process.get(pid) or self._by_process.setdefault(pid, self._new())


def _require_base_url(url: Any) -> None:
    """Refuses any other URL, as a framework's second HTTP client would send to it unsealed."""
    if (url.scheme, url.host) != ("https", AUTHORITY):
        # The URL is not shown, since it can hold a password.
        raise ConfigError(
            f"set the base URL to {BASE_URL}/v1 for OpenAI's API, or {BASE_URL} for Anthropic's "
            "or Ollama's. With any other, a request that misses this client (such as a "
            "framework's async call) leaves unsealed. This one was not sent"
        )


async def _content(request: Any) -> bytes:
    """Reads a body as `aread` does, but that keeps a streamed one while the request lives."""
    return b"".join([part async for part in request.stream])


@cache
def transports(http: ModuleType) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns the blocking and the async transport class. Each takes the `Sessions`."""
    from underseal._session.session import LocalAnswer

    class Body(http.SyncByteStream, http.AsyncByteStream):  # type: ignore[name-defined, misc]
        def __init__(
            self, answer: "NodeAnswer | RewrittenAnswer", translate: Callable[[Error], Exception]
        ) -> None:
            self._answer = answer
            self._translate = translate

        async def _translated(self, step: Awaitable[Any]) -> Any:
            try:
                return await step
            except Error as error:
                raise self._translate(error) from None

        async def aclose(self) -> None:
            await self._translated(self._answer.close())

        async def __aiter__(self) -> AsyncIterator[bytes]:
            while data := await self._translated(self._answer.read()):
                yield data

        def __iter__(self) -> Iterator[bytes]:
            while data := complete(self._translated(self._answer.read())):
                yield data

        def close(self) -> None:
            complete(self.aclose())

    class Shared:
        def __init__(self, sessions: Sessions) -> None:
            self._sessions = sessions

        async def _exchange(self, request: Any, body: bytes) -> Any:
            def translate(error: Error) -> Exception:
                return as_library_error(error, request, **error_bases(http, request))

            timeout = request.extensions.get("timeout", {}).get("read")
            try:
                _require_base_url(request.url)
                asked = self._sessions.current().request(
                    request.method,
                    request.url.raw_path.decode("ascii"),
                    request.headers.multi_items(),
                    body,
                    float("inf") if timeout is None else timeout,
                )
                del body  # So that the session can free it.
                answer = await asked
            except Error as error:
                raise translate(error) from None
            if isinstance(answer, LocalAnswer):
                headers = {"content-type": "application/json", "x-should-retry": "false"}
                return http.Response(answer.status, headers=headers, content=answer.content)
            stream = Body(answer, translate)
            simulated = self._sessions.simulated
            receipt = Receipt.of(answer.node, answer.model, simulated=simulated, cache=answer.cache)
            headers = {"content-type": answer.content_type, **receipt.headers()}
            if answer.dropped:
                headers["underseal-dropped"] = answer.dropped
            if answer.retry_after is not None:
                headers["retry-after"] = str(answer.retry_after)
            return http.Response(
                answer.status, headers=headers, stream=stream, extensions={EXTENSION: receipt}
            )

    class Transport(Shared, http.BaseTransport):  # type: ignore[name-defined, misc]
        def handle_request(self, request: Any) -> Any:
            return complete(self._exchange(request, request.read()))

        def close(self) -> None:
            complete(self._sessions.current().close())

    class AsyncTransport(Shared, http.AsyncBaseTransport):  # type: ignore[name-defined, misc]
        async def handle_async_request(self, request: Any) -> Any:
            return await self._exchange(request, await _content(request))

        async def aclose(self) -> None:
            await self._sessions.current().close()

    return Transport, AsyncTransport
