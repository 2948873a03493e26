"""What was authenticated before a fault reaches the app, and then the error does."""

import asyncio
import json
import time

import httpx
import pytest
from aiohttp import web
from typer.testing import CliRunner

import underseal
from support.proxy import proxy_to
from support.service import CHAT, DONE, begin_stream, chat, event, meddling, scripted_model
from underseal._cli.main import app
from underseal_core import cover
from underseal_core.cover import coding, shaper
from underseal_core.ohttp import media
from underseal_net import server

WORDS = [f"word{number} " for number in range(40)]
EVENTS = b"".join(map(event, WORDS))
STREAM = chat(stream=True)
FINAL_CHUNK = 17


def model_that_sends(body, content_type="text/event-stream"):
    async def model(request):
        return web.Response(body=body, content_type=content_type)

    return model


@pytest.fixture
def spoiling(shared, monkeypatch):
    """A relay that passes a whole sealed answer on in one write, after `relay.spoil` has had it."""

    async def meddle(post, request):
        if post.is_challenge:
            return None
        body, ending = relay.spoil(await relay.fetch(post))
        response = web.StreamResponse(headers={"content-type": media.CHUNKED_RESPONSE})
        await response.prepare(request)
        await response.write(body)
        if ending == "reset":
            server.abort(request)
        elif ending == "silence":
            await asyncio.Future()
        return response

    monkeypatch.setattr(cover, "DEFAULT_RATE", 3200)  # So that the last chunks are only filler.
    with meddling(shared, meddle) as relay:
        yield relay


def damaged(body):
    """In the tag of the last chunk before the final one."""
    at = len(body) - FINAL_CHUNK - 1
    return body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :], "end"


FAULTS = {
    "no final chunk": (lambda body: (body[:-FINAL_CHUNK], "end"), underseal.Truncated),
    "reset": (lambda body: (body[:-FINAL_CHUNK], "reset"), underseal.RelayError),
    "damaged chunk": (damaged, underseal.FormatError),
    "chunk too long": (lambda body: (body[:-FINAL_CHUNK] + b"\xff" * 8, "end"), underseal.Error),
}


def until_it_raises(pieces, error):
    got = []
    with pytest.raises(error):
        got.extend(pieces)
    return got


async def until_it_raises_async(pieces, error):
    got = []

    async def read():
        async for piece in pieces:
            got.append(piece)

    with pytest.raises(error):
        await read()
    return got


def read(service, path=CHAT, document=STREAM, **options):
    with underseal.Client(service) as client:
        client.verify()
        with client.stream("POST", path, json=document, **options) as response:
            yield from response.iter_raw()


@pytest.mark.parametrize("fault", FAULTS)
def test_all_but_the_closing_event_comes_before_the_error(shared, spoiling, fault):
    spoiling.spoil, error = FAULTS[fault]
    with scripted_model(shared, model_that_sends(EVENTS + DONE)):
        assert b"".join(until_it_raises(read(spoiling.service), error)) == EVENTS


def test_so_it_does_before_a_timeout(shared, spoiling, monkeypatch):
    def renew(answer):
        answer._deadline = time.monotonic() + (0 if b"".join(got) == EVENTS else 20)

    got = []
    monkeypatch.setattr("underseal._session.response.NodeAnswer._renew", renew)
    monkeypatch.setattr("underseal._session.response._SLOWEST_LINK", 1 << 30)
    spoiling.spoil = lambda body: (body[:-FINAL_CHUNK], "silence")
    with scripted_model(shared, model_that_sends(EVENTS + DONE)), pytest.raises(underseal.Timeout):
        got.extend(read(spoiling.service))
    assert b"".join(got) == EVENTS


def test_the_closing_event_stays_back_whatever_follows_it(shared, spoiling):
    spoiling.spoil, error = FAULTS["no final chunk"]
    with scripted_model(shared, model_that_sends(EVENTS + DONE + b": bye\n\n")):
        assert b"".join(until_it_raises(read(spoiling.service), error)) == EVENTS


def test_the_last_line_of_an_ollama_stream_stays_back(shared, spoiling):
    spoiling.spoil, error = FAULTS["damaged chunk"]
    lines = b'{"response":"a","done":false}\n' * 40
    with scripted_model(
        shared, model_that_sends(lines + b'{"done":true}\n', "application/x-ndjson")
    ):
        pieces = read(spoiling.service, "/api/generate", {"model": "stand-in", "prompt": "hi"})
        assert b"".join(until_it_raises(pieces, error)) == lines


def test_a_cut_inside_a_record_gives_its_whole_events(shared, spoiling, monkeypatch):
    def cut_after_two_frames_of_text(body):
        ticks = sent.index(b"data") // cover.FRAME + 2
        return body[: 16 + ticks * (2 + cover.FRAME + 16)], "end"

    def tick(self, real=shaper.Shaper.tick):
        plaintext = real(self)
        sent.extend(plaintext)
        return plaintext

    def uncoded(self, data):
        self._literal(data)

    sent, text = bytearray(), b"".join(map(event, WORDS[:10]))
    monkeypatch.setattr(cover, "DEFAULT_RATE", 200)
    monkeypatch.setattr(shaper.Shaper, "tick", tick)
    monkeypatch.setattr(shaper.Encoder, "encode", uncoded)
    spoiling.spoil = cut_after_two_frames_of_text
    with scripted_model(shared, model_that_sends(text + DONE)):
        got = b"".join(until_it_raises(read(spoiling.service), underseal.Truncated))
    assert got in (text[: text.index(event(word))] for word in WORDS[1:5])


@pytest.mark.parametrize("last", [coding.ABORT, 9], ids=["abort", "unknown record"])
def test_a_fault_in_the_cover_comes_after_the_text(shared, spoiling, monkeypatch, last):
    def end(self, trailing):
        self._data = self._data.removesuffix(DONE)
        self._close(last, 0)

    monkeypatch.setattr(shaper.Shaper, "end", end)
    spoiling.spoil = lambda body: (body, "end")
    with scripted_model(shared, model_that_sends(EVENTS + DONE)):
        assert b"".join(until_it_raises(read(spoiling.service), underseal.FormatError)) == EVENTS


async def check_every_way_in(party):
    """Each gets all of WORDS, and then an error."""
    service = party.service
    with underseal.openai_client(service) as ai:
        chunks = until_it_raises(ai.chat.completions.create(**STREAM), underseal.Error)
    assert [chunk.choices[0].delta.content for chunk in chunks] == WORDS

    async with underseal.async_openai_client(service) as ai:
        stream = await ai.chat.completions.create(**STREAM)
        chunks = await until_it_raises_async(stream, underseal.Error)
    assert [chunk.choices[0].delta.content for chunk in chunks] == WORDS

    result = CliRunner().invoke(app, ["chat", "--service", str(service), "hello"])
    assert (result.exit_code, result.stdout) == (1, "".join(WORDS) + "\n")

    async with (
        proxy_to(party) as origin,
        httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as http,
        http.stream("POST", origin + CHAT, json=STREAM) as response,
    ):
        got = await until_it_raises_async(response.aiter_raw(), httpx.RemoteProtocolError)
    text, _, error = b"".join(got).partition(b"event: error\ndata: ")
    assert (text, json.loads(error)["error"]["code"]) == (EVENTS, "service_error")


async def test_the_sdks_the_command_and_the_proxy_give_the_text_first(shared, spoiling):
    spoiling.spoil = damaged
    with scripted_model(shared, model_that_sends(EVENTS + DONE)):
        await check_every_way_in(spoiling)


@pytest.mark.parametrize("cleanly", [False, True])
async def test_so_they_do_when_the_model_hangs_up(shared, cleanly):
    async def model(request):
        if cleanly:
            return web.Response(body=EVENTS, content_type="text/event-stream")
        response = await begin_stream(request)
        await response.write(EVENTS)
        await server.break_off(request)
        return response

    with scripted_model(shared, model):
        await check_every_way_in(shared)


def test_an_error_event_waits_for_the_end_of_the_filler_and_then_comes(shared):
    """An SDK hangs up at that event too."""
    error = b'data: {"error":{"message":"no room"}}\n\n'

    async def model(request):
        response = await begin_stream(request)
        await response.write(EVENTS + error)
        await server.break_off(request)
        return response

    with scripted_model(shared, model), meddling(shared) as relay:
        pieces = ((piece, relay.whole) for piece in read(relay.service))
        got = until_it_raises(pieces, underseal.Truncated)
    assert b"".join(piece for piece, _ in got) == EVENTS + error
    assert got[-1] == (error, 1)


def test_the_command_reads_what_the_sdks_read(shared):
    odd = b'data: {"choices":[{"delta":{"content":"!"},"logprobs":-Infinity}]}\n\n'
    body = event("\ud83d") + event("\ude00") + odd + event("\ud83d") + DONE
    with scripted_model(shared, model_that_sends(body)):
        result = CliRunner().invoke(app, ["chat", "--service", str(shared.service), "hello"])
    assert (result.exit_code, result.stdout) == (0, "\U0001f600!\ufffd\n")


def test_the_anthropic_sdk_gives_the_text_first(shared, spoiling):
    spoiling.spoil = damaged
    with underseal.anthropic_client(spoiling.service) as ai:
        stream = ai.messages.create(**STREAM, max_tokens=99)
        kinds = [item.type for item in until_it_raises(stream, underseal.FormatError)]
    assert (kinds[0], kinds[-1]) == ("message_start", "message_delta")


def test_a_fault_in_binary_http_comes_after_the_text(shared, spoiling, monkeypatch):
    monkeypatch.setattr(shaper, "_END", b"\0\0\1")  # Padding must be zeros.
    spoiling.spoil = lambda body: (body, "end")
    with scripted_model(shared, model_that_sends(EVENTS + DONE)):
        assert b"".join(until_it_raises(read(spoiling.service), underseal.FormatError)) == EVENTS
