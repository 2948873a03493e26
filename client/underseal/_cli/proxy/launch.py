"""`underseal run`: a proxy of one command's own, for as long as that command runs."""

import asyncio
import os
import secrets
import shutil
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from underseal import AsyncClient
from underseal._cli.chat import choose_model
from underseal._cli.proxy import coding_apps, environment, server, signals
from underseal._cli.proxy.access import Access
from underseal._cli.proxy.handler import Proxy
from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError
from underseal_net import sockets
from underseal_net.process import malloc

_PASSED_ON = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGBREAK")


async def with_proxy(client: AsyncClient, command: Sequence[str], model: str | None) -> int:
    """Runs the command once the service has verified, and returns its exit status."""
    async with client:
        program = shutil.which(command[0])  # On Windows this also finds npm's `.cmd` files.
        if program is None:
            raise ConfigError(f"there is no program named {command[0]!a}")
        model = choose_model(await client.get("/v1/models"), model)
        releases = (await client.manifest()).releases
        listed = {each.name: each for release in releases for each in release.models}
        settings = coding_apps.variables(listed[model])
        if client.simulated:
            print(NO_PROTECTION, file=sys.stderr)
        key = secrets.token_hex(32)
        listener = sockets.bind("127.0.0.1:0", reuse_port=sys.platform == "linux")
        async with server.serve(listener, Proxy(client, Access(key)).handle):
            origin = f"http://{sockets.address_of(listener)}"
            variables = environment.for_app(os.environ, origin, key, model) | settings
            with _port_inherited(listener), malloc.trimmed_on_a_timer():
                return await _run([program, *command[1:]], variables)


@contextmanager
def _port_inherited(listener: socket.socket) -> Iterator[None]:
    """Has the command inherit a socket on the proxy's port, so that no other user can bind it.

    The command outlives a proxy that is killed, and what it starts can outlive both.
    """
    if sys.platform != "linux":  # Elsewhere a second socket could get the listener's connections.
        listener.set_inheritable(True)
        yield
        return
    # This one does not listen, so a late request is refused and does not hang.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)  # Within one user only.
        holder.bind(listener.getsockname())
        holder.set_inheritable(True)
        yield


async def _run(command: Sequence[str], variables: Mapping[str, str]) -> int:
    received: asyncio.Queue[int] = asyncio.Queue()  # One may come while the command starts.
    with signals.handled(received.put_nowait, *_PASSED_ON):
        try:
            # It gets the port's socket and the shell's descriptors. No other is inheritable.
            child = await asyncio.create_subprocess_exec(*command, env=variables, close_fds=False)
        except OSError as error:
            raise ConfigError(f"cannot run {command[0]!a}: {error.strerror}") from None
        passing = asyncio.create_task(_pass_on(received, child))
        status = await child.wait()
        passing.cancel()
    return status if status >= 0 else 128 - status  # As a shell reports a signal.


async def _pass_on(received: asyncio.Queue[int], child: asyncio.subprocess.Process) -> None:
    while True:
        number = await received.get()
        if not _from_keyboard(number):
            with suppress(ProcessLookupError):
                child.send_signal(number)


def _from_keyboard(number: int) -> bool:
    """Says whether the terminal has signalled the command too. Many quit at a second Ctrl-C."""
    if sys.platform != "win32":
        with suppress(OSError), Path(os.ctermid()).open("rb", buffering=0) as terminal:
            in_front = os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
            return in_front and number in (signal.SIGINT, signal.SIGQUIT)
    return sys.platform == "win32" and number != signal.SIGTERM
