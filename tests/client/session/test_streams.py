"""Streams, whole and broken, and what the relay sees of them."""

import asyncio
import threading

import pytest
from aiohttp import web

import underseal
from support import wire
from support.service import (
    CHAT,
    DONE,
    begin_stream,
    chat,
    event,
    meddling,
    scripted_model,
    sealed_reply,
    wait_until,
)
from underseal._session import delivery
from underseal_core import cover
from underseal_core.cover import padding, shaper
from underseal_core.ohttp import media
from underseal_net import server
from underseal_sandbox.cli.recording import chunk_sizes

STREAM = chat(stream=True)
FINAL_CHUNK = 17


def test_a_token_arrives_while_the_model_is_still_working(shared):
    go_on = threading.Event()

    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        await wire.until(go_on.is_set)
        await response.write(DONE)
        return response

    with (
        scripted_model(shared, model),
        underseal.Client(shared.service) as client,
        client.stream("POST", CHAT, json=STREAM) as response,
    ):
        pieces = response.iter_bytes()
        assert next(pieces) == event("one")
        go_on.set()
        assert b"".join(pieces) == DONE


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda body: body[:-FINAL_CHUNK],
        lambda body: body[:-1],
        lambda body: body[:16],
        lambda body: body + b"\0",
        lambda body: body[:30] + bytes([body[30] ^ 1]) + body[31:],
    ],
    ids=["no final chunk", "one byte short", "no chunk", "one byte more", "one bit changed"],
)
def test_an_answer_that_the_relay_cuts_or_changes_raises(shared, spoil, stream):
    async def meddle(post, request):
        return None if post.is_challenge else sealed_reply(spoil(await relay.fetch(post)))

    with (
        meddling(shared, meddle) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.FormatError),
    ):
        client.post(CHAT, json=chat(stream=stream))
    assert len(relay.sealed) == 1


def test_a_stream_that_the_model_cuts_gives_what_came_and_then_raises(shared):
    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        await asyncio.sleep(0.1)
        server.abort(request)
        return response

    with (
        scripted_model(shared, model),
        meddling(shared) as relay,
        underseal.Client(relay.service) as client,
    ):
        with client.stream("POST", CHAT, json=STREAM) as response:
            pieces = response.iter_bytes()
            assert next(pieces) == event("one")
            with pytest.raises(underseal.Truncated, match="model server broke off"):
                next(pieces)
        assert relay.whole == 1  # The relay cannot tell when, or even that, it broke.
        assert client.post(CHAT, json=chat()).status_code == 502


def test_large_closing_events_leave_with_the_last_tick(shared, monkeypatch):
    told, end = [], cover.Shaper.end
    monkeypatch.setattr(cover.Shaper, "end", lambda self, n=0: (told.append(n), end(self, n)))
    closing = b'data: {"type":"response.output_text.done","text":"%b"}\n\n' % (b"x" * 3000)
    closing += b'data: {"type":"response.completed"}\n\n'
    delta = b'data: {"type":"response.output_text.delta"}\n\n'

    async def model(request):
        response = await begin_stream(request)
        await response.write_eof(delta + closing)
        return response

    with scripted_model(shared, model), underseal.Client(shared.service) as client:
        document = {"model": "stand-in", "input": "hello", "stream": True}
        assert client.post("/v1/responses", json=document).content == delta + closing
    assert told == [len(closing)]


def test_frames_are_equal_and_flow_while_the_model_is_silent(shared):
    async def model(request):
        await wire.until(lambda: relay.answers and len(relay.answers[0]) > 5 * cover.FRAME)
        response = await begin_stream(request)
        for word in ("a", "much longer token" * 10, "b"):
            await response.write(event(word))
            await asyncio.sleep(0.05)
        await response.write(DONE)
        return response

    with (
        meddling(shared) as relay,
        scripted_model(shared, model),
        underseal.Client(relay.service) as client,
    ):
        assert client.post(CHAT, json=STREAM).content.endswith(event("b") + DONE)
    sizes = chunk_sizes(bytes(relay.answers[0]))
    assert set(sizes) == {cover.FRAME + 16}
    assert len(sizes) % 8 == 0


@pytest.mark.parametrize(("hold", "stream"), [(False, False), (True, True)])
def test_a_held_answer_shows_the_relay_filler_and_the_app_nothing_until_it_is_whole(
    shared, hold, stream
):
    ended = []

    async def model(request):
        response = await begin_stream(request)
        await response.write(event("one"))
        await wire.until(lambda: relay.answers and len(relay.answers[0]) > 2 * cover.FRAME)
        ended.append(True)
        await response.write(DONE)
        return response

    with (
        meddling(shared) as relay,
        scripted_model(shared, model),
        underseal.Client(relay.service, hold=hold) as client,
        client.stream("POST", CHAT, json=chat(stream=stream)) as response,
    ):
        assert ended
        assert response.read() == event("one") + DONE


def test_short_prompts_look_alike_to_the_relay(shared):
    with meddling(shared) as relay, underseal.Client(relay.service) as client:
        for text in ("hi", "a much longer question " * 40):
            client.post(CHAT, json=chat(text))
    assert len({len(post.body) for post in relay.sealed}) == 1


def test_hanging_up_at_done_does_not_give_the_true_end_away(shared):
    with meddling(shared) as relay, underseal.Client(relay.service) as client:
        with client.stream("POST", CHAT, json=STREAM) as response:
            assert any(line == "data: [DONE]" for line in response.iter_lines())
        assert relay.whole == 1


@pytest.mark.parametrize(("seen", "leave"), [(DONE, "cancel"), (DONE, "close")])
async def test_nor_does_leaving_while_another_task_reads(shared, seen, leave):
    async def model(request):
        response = await begin_stream(request)
        await response.write_eof(event("hi") + DONE)
        return response

    async def read():
        async for data in response.aiter_raw():
            if seen in data:
                arrived.set()

    arrived = asyncio.Event()
    with scripted_model(shared, model), meddling(shared) as relay:
        async with (
            underseal.AsyncClient(relay.service) as client,
            client.stream("POST", CHAT, json=STREAM) as response,
        ):
            reader = asyncio.create_task(read())
            await arrived.wait()
            if leave == "cancel":
                reader.cancel()
                await asyncio.wait([reader])
            else:
                await response.aclose()
                await reader
        assert relay.whole == 1


def test_filler_after_the_end_may_outlast_the_apps_timeout(shared, monkeypatch):
    monkeypatch.setitem(shaper._TICKS, cover.Mode.STREAM, padding.Classes(3 * cover.SECOND, 8))
    with underseal.Client(shared.service) as client:
        client.verify()
        assert client.post(CHAT, json=STREAM, timeout=2).content.endswith(DONE)


def test_but_a_relay_cannot_stretch_that_filler_at_will(shared):
    async def dribble(post, request):
        if post.is_challenge:
            return None
        whole = await relay.fetch(post)
        response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
        await response.prepare(request)
        for start in range(0, len(whole), 320):
            await response.write(whole[start : start + 320])
            await asyncio.sleep(1)
        return response

    async def model(request):
        return web.Response(body=event("hi") + DONE, content_type="text/event-stream")

    with (
        scripted_model(shared, model),
        meddling(shared, dribble) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.Timeout),
    ):
        client.post(CHAT, json=STREAM, timeout=2)


def test_a_stream_that_breaks_off_gives_its_last_whole_event_first(shared, monkeypatch):
    async def at_once(post, request):
        return None if post.is_challenge else sealed_reply(await relay.fetch(post))

    monkeypatch.setattr(shaper.Shaper, "end", lambda self, trailing: self.abort())
    got = b""
    with (
        meddling(shared, at_once) as relay,
        underseal.Client(relay.service) as client,
        client.stream("POST", CHAT, json=STREAM) as response,
    ):
        pieces = response.iter_raw()
        while b'"finish_reason":"stop"' not in got.replace(b" ", b""):
            got += next(pieces)
        with pytest.raises(underseal.Truncated, match="broke off"):
            next(pieces)
    assert got.endswith(b"\n\n")
    assert DONE not in got


class Endless:
    def __init__(self, head):
        self.head, self.started, self.stopped = head, False, False

    async def __call__(self, request):
        self.started = True
        try:
            if self.head:
                await begin_stream(request)
            await asyncio.Future()
        finally:
            self.stopped = True


def test_a_stream_that_was_closed_does_not_end_as_if_whole(shared):
    async def model(request):
        await (await begin_stream(request)).write(event("one"))
        await asyncio.Future()

    with (
        scripted_model(shared, model),
        underseal.Client(shared.service) as client,
        client.stream("POST", CHAT, json=STREAM) as response,
    ):
        pieces = response.iter_bytes()
        next(pieces)
        response.close()
        with pytest.raises(underseal.Truncated):
            next(pieces)


def test_closing_a_stream_before_its_first_token_stops_the_model(shared):
    model = Endless(head=True)
    with scripted_model(shared, model), underseal.Client(shared.service) as client:
        with client.stream("POST", CHAT, json=STREAM):
            assert not model.stopped
        wait_until(lambda: model.stopped)


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_before_the_model_has_answered_at_all_stops_it(shared, stream):
    model = Endless(head=False)
    with scripted_model(shared, model):
        async with underseal.AsyncClient(shared.service) as client:
            call = asyncio.create_task(client.post(CHAT, json=chat(stream=stream)))
            await wire.until(lambda: model.started)
            call.cancel()
            await wire.until(lambda: model.stopped)


@pytest.mark.parametrize("head", [False, True])
def test_filler_does_not_defeat_the_apps_timeout(shared, head):
    model = Endless(head)
    with scripted_model(shared, model), underseal.Client(shared.service) as client:
        client.verify()
        while not model.started:  # On a slow machine the time may run out before that.
            with pytest.raises(underseal.Timeout):
                client.post(CHAT, json=STREAM, timeout=0.5)
        wait_until(lambda: model.stopped)


def test_the_client_bounds_what_a_node_sends(shared, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_WHOLE_ANSWER", 10_000)
    with underseal.Client(shared.service) as client, pytest.raises(underseal.FormatError):
        client.post(CHAT, json=chat("x" * 30_000))


@pytest.mark.parametrize("status", [200, 400])
def test_the_client_bounds_what_a_relay_sends(shared, status):
    sent = []

    async def flood(post, request):
        kind = media.RESPONSE if status == 200 else media.PROBLEM
        response = web.StreamResponse(status=status, headers={"content-type": kind})
        await response.prepare(request)
        while sum(sent) < 256 << 20:
            await response.write(bytes(1 << 16))
            sent.append(1 << 16)
        return response

    with (
        meddling(shared, flood) as relay,
        underseal.Client(relay.service) as client,
        pytest.raises(underseal.Error),
    ):
        client.post(CHAT, json=chat())
    assert sum(sent) < 64 << 20
