"""Finds a host's addresses, with one lookup at a time, on a thread of its own.

A lookup holds its thread even after its caller has left. On the loop's few threads, a name server
that never answers would keep every other host from being found.
"""

import asyncio
import ipaddress
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress


class Lookup:
    def __init__(self, host: str, port: int) -> None:
        self._host = host
        self._port = port
        self._task: asyncio.Task[list[str]] | None = None

    async def addresses(self) -> list[str]:
        with suppress(ValueError):
            ipaddress.ip_address(self._host)
            return [self._host]
        task = self._task
        if task is None or task.done():
            task = self._task = asyncio.create_task(self._resolve())
            # If every caller has left, the loop would log a failure.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([task])  # Unlike `await task`, this never cancels it.
        return task.result()

    async def _resolve(self) -> list[str]:
        thread = ThreadPoolExecutor(1)
        found = thread.submit(socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM)
        thread.shutdown(wait=False)
        return [str(each[4][0]) for each in await asyncio.wrap_future(found)]
