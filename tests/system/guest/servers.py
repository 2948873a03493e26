"""The tests' own servers, which guests reach through QEMU's forwards."""

import asyncio
import threading
from contextlib import AsyncExitStack

from aiohttp import web

from underseal_sandbox.ports import reserved


class Servers:
    """Runs servers on loopback, in a thread, until the block ends."""

    def __enter__(self):
        self._loop, self._stack = asyncio.new_event_loop(), AsyncExitStack()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._await(self._stack.aclose())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def enter(self, block):
        """Enters an asynchronous context manager."""
        return self._await(self._stack.enter_async_context(block))

    def reserve(self):
        """Returns a port for a server that starts later."""
        return self._stack.enter_context(reserved())

    def serve(self, handler, tls=None):
        """Returns the port at which `handler` answers."""

        async def start():
            runner = web.ServerRunner(web.Server(handler), shutdown_timeout=1)
            await runner.setup()
            self._stack.push_async_callback(runner.cleanup)
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            return runner.addresses[0][1]

        return self._await(start())

    def _await(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
