"""A covered stream's frames follow the clock and the release, and not the link."""

import asyncio

import httpx
import pytest
from msgspec.structs import replace

from support.service import DONE, Standard, begin_stream, chat, event, message, scripted_model
from underseal_core import cover
from underseal_core.ohttp import media
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.schema import to_json
from underseal_gateway.request.ticker import Ticker
from underseal_net.server.aiohttp_hooks import Connection
from underseal_sandbox.cli.recording import chunk_sizes

TAG = 16


def frames(sandbox):
    """How many frames each chunk of a streamed answer has."""
    standard = Standard(sandbox)
    inner = message(chat(stream=True), fields=[cover.request_field(cover.Mode.STREAM)])
    sealed, _ = standard.seal(inner, chunked=True)
    headers = {"content-type": media.CHUNKED_REQUEST}
    body = standard.http.post(standard.url, content=sealed, headers=headers).content
    return [(size - TAG) / cover.FRAME for size in chunk_sizes(body)]


def test_a_rate_is_published_only_if_it_is_set():
    config = ModelConfig("m", "http://model:8000", "0" * 64, "vllm")
    assert b"tokens_per_second" not in to_json(config.published())
    assert b'"tokens_per_second":500' in to_json(replace(config, tokens_per_second=500).published())


def test_the_release_gives_the_starting_rate(shared, monkeypatch):
    models = shared.parties["node-1"].models
    monkeypatch.setitem(models, "stand-in", replace(models["stand-in"], tokens_per_second=500))
    assert set(frames(shared)[1:]) == {3}


def test_a_late_gateway_makes_up_its_ticks_with_frames_of_the_same_size(shared, monkeypatch):
    waits, real = [], Ticker.next_tick

    async def late(self):
        waits.append(await real(self))
        return 10 * len(waits)

    monkeypatch.setattr(Ticker, "next_tick", late)
    counts = frames(shared)
    assert set(counts) == {1}
    assert len(counts) > 2 * len(waits)


def test_a_relay_that_stalls_a_stream_gets_a_cut_and_no_burst(shared, monkeypatch):
    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        monkeypatch.setattr(Connection, "writing_paused", True, raising=False)
        await asyncio.sleep(5)
        await response.write_eof(DONE)
        return response

    with scripted_model(shared, model), pytest.raises(httpx.TransportError):
        frames(shared)
