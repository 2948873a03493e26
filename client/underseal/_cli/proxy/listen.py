"""`underseal proxy`: where it listens, what it prints and how it stops."""

import asyncio
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from underseal import AsyncClient
from underseal._cli.proxy import server, signals
from underseal._cli.proxy.access import Access
from underseal._cli.proxy.handler import Proxy
from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError
from underseal_core.urls import is_loopback
from underseal_net import sockets
from underseal_net.process import malloc

_UNSEALED = """\
Prompts are not sealed until they reach this proxy. If an app has HTTP_PROXY or ALL_PROXY set,
also set NO_PROXY={host} for it, or it will hand its prompts to that proxy instead."""
_ANY_KEY = "Any API key will do: it is dropped here. To check the service: curl {origin}/v1/models"
_OWN_KEY = "Apps give the key as their API key. The status page takes it as its password."


def _bind(listen: str, access: Access) -> socket.socket:
    try:
        host, _ = sockets.split_address(listen, "--listen")
    except ValueError as error:
        raise ConfigError(str(error)) from None
    if not access.keyed and not is_loopback(host):
        raise ConfigError(
            "--listen beyond loopback needs --key-file, "
            "or the proxy would serve whoever can connect"
        )
    return sockets.bind(listen)


@asynccontextmanager
async def serve(client: AsyncClient, listen: str, access: Access) -> AsyncIterator[str]:
    """Serves the proxy while the block runs, and yields its origin."""
    sock = _bind(listen, access)
    async with server.serve(sock, Proxy(client, access).handle):
        yield f"http://{sockets.address_of(sock)}"


async def until_stopped(client: AsyncClient, listen: str, access: Access) -> None:
    stopped = asyncio.Event()
    with signals.handled(lambda _: stopped.set(), "SIGINT", "SIGTERM", "SIGBREAK"):
        async with client, serve(client, listen, access) as origin:
            _announce(origin, access.keyed, client.simulated)
            with malloc.trimmed_on_a_timer():
                await stopped.wait()


def _announce(origin: str, keyed: bool, simulated: bool) -> None:
    print(
        f"OpenAI base URL:     {origin}/v1\n"
        f"Anthropic, Ollama:   {origin}\n"
        f"Status page:         {origin}/",
        flush=True,
    )
    host = origin.removeprefix("http://").rpartition(":")[0].strip("[]")
    print(_UNSEALED.format(host=host if is_loopback(host) else "THIS_HOST"), file=sys.stderr)
    print(_OWN_KEY if keyed else _ANY_KEY.format(origin=origin), file=sys.stderr)
    if simulated:
        print(NO_PROTECTION, file=sys.stderr)
