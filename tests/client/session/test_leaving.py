"""An app that leaves once the model has ended waits for no filler, yet all of it is read."""

import asyncio
import threading
from types import SimpleNamespace

import openai
import pytest
from aiohttp import web

import underseal
from support import wire
from support.proxy import proxy_to
from support.service import chat, meddling
from underseal._session import response as answers
from underseal_core.ohttp import media

STREAM = chat(stream=True)
FINAL_CHUNK = 17


@pytest.fixture
def slow_end(shared):
    """A relay that keeps the final chunk until `go`, and notes whether the client stayed."""

    async def meddle(post, request):
        if post.is_challenge:
            return None
        body = await relay.fetch(post)
        response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
        await response.prepare(request)
        await response.write(body[:-FINAL_CHUNK])
        await wire.until(end.go.is_set)
        await asyncio.sleep(0.1)  # A hang-up would cancel this.
        end.stayed = True
        await response.write_eof(body[-FINAL_CHUNK:])
        return response

    with meddling(shared, meddle) as relay:
        end = SimpleNamespace(service=relay.service, go=threading.Event(), stayed=False)
        yield end


def test_a_blocking_app(slow_end):
    with underseal.openai_client(slow_end.service) as ai:
        with ai.chat.completions.create(**STREAM) as stream:
            assert any(chunk.choices[0].finish_reason for chunk in stream)
        slow_end.go.set()
    assert slow_end.stayed


async def leave_at_the_finish(ai):
    async with await ai.chat.completions.create(**STREAM) as stream:
        async for chunk in stream:
            if chunk.choices[0].finish_reason:
                return
    pytest.fail("the stream gave no reason for finishing")


async def test_an_async_app(slow_end):
    async with underseal.async_openai_client(slow_end.service) as ai:
        await leave_at_the_finish(ai)
        slow_end.go.set()
    assert slow_end.stayed


async def test_an_app_behind_the_proxy(slow_end):
    async with proxy_to(slow_end) as origin:
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(base_url=f"{origin}/v1", api_key="-", http_client=http) as ai:
            await leave_at_the_finish(ai)
        slow_end.go.set()
    assert slow_end.stayed


def test_a_relay_cannot_keep_the_client_from_closing(slow_end, monkeypatch):
    monkeypatch.setattr(answers, "_LINGER", 0.1)
    with (
        underseal.openai_client(slow_end.service) as ai,
        ai.chat.completions.create(**STREAM) as stream,
    ):
        assert any(chunk.choices[0].finish_reason for chunk in stream)
    assert not slow_end.stayed


async def test_nor_after_an_app_gave_up_waiting_for_the_filler(slow_end, monkeypatch):
    monkeypatch.setattr(answers, "_LINGER", 0.1)
    ai = underseal.async_openai_client(slow_end.service)
    async with await ai.chat.completions.create(**STREAM) as stream:
        while not (await anext(stream)).choices[0].finish_reason:
            pass
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(stream), 0.2)
    await asyncio.wait_for(ai.close(), 4)
    assert not slow_end.stayed
