"""The local proxy, on the test's own loop."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial

import underseal
from underseal._cli.proxy.access import Access
from underseal._cli.proxy.listen import serve
from underseal_sandbox.parties import model_answers


@asynccontextmanager
async def proxy_to(sandbox, listen="127.0.0.1:0", key=None, origins=(), **options):
    async with (
        underseal.AsyncClient(sandbox.service, **options) as client,
        serve(client, listen, Access(key, origins)) as origin,
    ):
        yield origin


def cut_streams(model, monkeypatch):
    """Has the stand-in repeat its first event, and then stop short when the result is set."""
    cut = threading.Event()

    def short(events, reply):
        while not cut.is_set():
            yield next(events(reply))

    model.delay = 0.01
    for path, events in list(model_answers.STREAMED.items()):
        monkeypatch.setitem(model_answers.STREAMED, path, partial(short, events))
    return cut


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)
