"""The local proxy, on the test's own loop."""

import asyncio
import threading
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace

import underseal
from underseal._cli.proxy.access import Access
from underseal._cli.proxy.listen import serve
from underseal_core.attestation import nvidia, quote
from underseal_core.verify.witnesses import policy_of
from underseal_publisher.log import service_file
from underseal_sandbox.parties import model_answers


@asynccontextmanager
async def proxy_to(sandbox, listen="127.0.0.1:0", key=None, origins=(), **options):
    async with (
        underseal.AsyncClient(sandbox.service, **options) as client,
        serve(client, listen, Access(key, origins)) as origin,
    ):
        yield origin


def as_real(sandbox, monkeypatch):
    """Returns the sandbox under a real service's file, with its roots in the vendors' place."""
    service = sandbox.publisher.service()
    for vendor in (quote, nvidia):

        def verify(proof, expected, _, now, real=vendor.verify):
            return real(proof, expected, service.simulated, now)

        monkeypatch.setattr(vendor, "verify", verify)
    path = sandbox.plan.path("real.toml")
    path.write_bytes(service_file.render(replace(service, simulated=None)))
    witnesses = [party.key.vkey for party in policy_of(service.log).witnesses.values()]
    return SimpleNamespace(service=path, witnesses=witnesses)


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
