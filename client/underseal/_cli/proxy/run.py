"""The proxy as a process: where it listens, what it prints and how it stops."""

import asyncio
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from underseal import AsyncClient
from underseal._cli.proxy import handler, server
from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError
from underseal_core.urls import is_loopback
from underseal_net import sockets
from underseal_net.process import malloc

ADVICE = """\
Prompts are not sealed until they reach this proxy. If an app has HTTP_PROXY or ALL_PROXY set,
also set NO_PROXY={host} for it, or it will hand its prompts to that proxy instead.
Any API key will do: it is dropped here. To check the service: curl {origin}/v1/models"""


def _bind(listen: str) -> socket.socket:
    try:
        host, _ = sockets.split_address(listen, "--listen")
    except ValueError:
        host = ""
    if not is_loopback(host):
        raise ConfigError(
            "--listen must be a loopback address and a port, like 127.0.0.1:8787: "
            "prompts reach the proxy unsealed, and it serves whoever can connect"
        )
    return sockets.bind(listen)


@asynccontextmanager
async def serve(client: AsyncClient, listen: str) -> AsyncIterator[str]:
    """Serves the proxy while the block runs, and yields its origin."""
    sock = _bind(listen)
    async with server.serve(sock, partial(handler.handle, client)):
        yield f"http://{sockets.address_of(sock)}"


async def until_stopped(client: AsyncClient, listen: str) -> None:
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    async with client, serve(client, listen) as origin:
        print(
            f"OpenAI base URL:     {origin}/v1\n"
            f"Anthropic, Ollama:   {origin}\n"
            f"Status page:         {origin}/",
            flush=True,
        )
        host = origin.removeprefix("http://").rpartition(":")[0].strip("[]")
        print(ADVICE.format(host=host, origin=origin), file=sys.stderr)
        if client.simulated:
            print(NO_PROTECTION, file=sys.stderr)
        with malloc.trimmed_on_a_timer():
            await stopped.wait()
