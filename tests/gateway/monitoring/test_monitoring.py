import asyncio
import time
from types import SimpleNamespace

import pytest
from aiohttp import web
from msgspec.structs import replace

from support import service
from support.metrics import samples
from support.service import Standard, chat, message
from underseal_core import cover
from underseal_core.attestation.types import Policy
from underseal_core.errors import StateError
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_gateway.evidence.providers import QuoteError
from underseal_gateway.monitoring import noise, vitals
from underseal_gateway.request.endpoint import Endpoint
from underseal_sandbox import Sandbox


class Watched(Standard):
    """A node behind an endpoint whose clock is the test."""

    def __init__(self, sandbox, endpoint, origin):
        super().__init__(sandbox)
        self.sandbox, self.endpoint, self.origin = sandbox, endpoint, origin
        self.node, self.url = sandbox.parties["node-1"], origin + GATEWAY_PATH

    def page(self):
        return self.http.get(self.origin + "/metrics").text

    def next_page(self):
        self.sandbox.call(self.endpoint.metrics.refresh())
        return {
            (name.removeprefix("underseal_gateway_"), *labels): value
            for (name, *labels), value in samples(self.page()).items()
        }

    def health(self):
        self.sandbox.call(self.endpoint.vitals.check())
        response = self.http.get(self.origin + "/healthz")
        assert (response.status_code == 200) == (response.text == "ok\n")
        return response.text.strip()


def watching(sandbox):
    endpoint = service.on_loop(sandbox, Endpoint, sandbox.parties["node-1"])
    with service.serving(sandbox, endpoint.handle) as listener:
        yield Watched(sandbox, endpoint, listener.url)


@pytest.fixture
def watched(shared):
    yield from watching(shared)


@pytest.fixture(scope="module")
def paid():
    with Sandbox(tokens=True, remote_backend=True) as sandbox:
        yield from watching(sandbox)


def some_of_everything(watched):
    held = [cover.request_field(cover.Mode.HOLD)]
    watched.evidence(bytes(32))
    watched.ask(message(chat()))
    watched.ask(message(chat(temperature="hot")))
    watched.ask(message(chat(model="other")))
    for copy in [watched.seal(message(chat()))[0]] * 2:
        watched.post(copy)
    watched.post(b"\xee" * 99)

    async def model(request):
        if b"dies" in await request.read():
            raise asyncio.CancelledError
        return web.json_response({}, status=500)

    with service.scripted_model(watched.sandbox, model):
        for text in ("dies", "fails"):
            watched.ask(message(chat(text)))
            watched.ask(message(chat(text), fields=held), chunked=True)


def test_each_request_is_counted_once_by_its_outcome(watched, monkeypatch):
    monkeypatch.setattr(noise.Count, "show", lambda _, true_count: true_count)
    before = watched.page()
    some_of_everything(watched)
    assert watched.page() == before  # Until the clock strikes.
    counts = {key[1]: n for key, n in watched.next_page().items() if n and "requests" in key[0]}
    once = dict.fromkeys(("challenge", "replayed", "stale_key"), 1)
    twice = dict.fromkeys(("answered", "other_refusal", "backend_failed", "model_error"), 2)
    assert counts == once | twice


def test_requests_reach_the_page_through_noise_alone(watched, monkeypatch):
    monkeypatch.setattr(noise.Count, "show", lambda *_: 7)
    monkeypatch.setattr(noise, "level", lambda _: 7)
    before, slots = watched.next_page(), watched.node.backends.slots["stand-in"]
    some_of_everything(watched)
    monkeypatch.setattr(slots, "running", {object()})
    monkeypatch.setattr(slots, "waiting", {object(): None})
    monkeypatch.setattr(slots, "queued", 1)
    service.on_loop(watched.sandbox, setattr, watched.endpoint.vitals, "quote_seconds", 0.01)
    assert watched.next_page() == before | {("quote_seconds",): 0.25}


def test_every_expiry_is_shown(paid):
    page, now = paid.next_page(), time.time()
    ends = {key[1]: end for key, end in page.items() if key[0] == "expiry_timestamp_seconds"}
    assert ends.pop("release") == paid.sandbox.publisher.manifest().releases[0].expires
    assert ends.keys() == {"collateral", "backend_evidence"}
    assert min(ends.values()) > now >= page["cosigned_timestamp_seconds",] > now - 600
    assert page["model_up", "stand-in"] == 1


def failing(error):
    async def fail(*_):
        raise error

    return fail


def later(seconds):
    return SimpleNamespace(time=lambda: time.time() + seconds, monotonic=time.monotonic)


FAULTS = {
    "no_quote": lambda node: (node.attester, "attest", failing(QuoteError())),
    "hardware_refused": lambda node: (
        node,
        "config",
        replace(node.config, policy=Policy(("OutOfDate",))),
    ),
    "tokens_unavailable": lambda node: (node.redeemer._store, "spend", failing(StateError())),
    "release_expired": lambda node: (node.withdrawal, "release_expires", int(time.time())),
    "certificate_expired": lambda node: (node, "hop", node.hop._replace(expires=int(time.time()))),
    "log_stale": lambda _: (vitals, "time", later(3700)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_health_names_what_would_stop_a_prompt(paid, monkeypatch, name):
    assert paid.health() == "ok"
    monkeypatch.setattr(*FAULTS[name](paid.node))
    assert paid.health() == name
    assert [key[1] for key, on in paid.next_page().items() if on and key[0] == "trouble"] == [name]


def test_each_start_shows_as_a_new_one_however_soon_it_comes(shared):
    pages = [each.next_page() for _ in range(3) for each in watching(shared)]
    assert len({page["start_timestamp_seconds",] for page in pages}) == 3
