"""Answers that break off or outgrow a limit, through a real relay and gateway."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

import underseal
from support.service import CHAT, DONE, Standard, begin_stream, chat, event, message, scripted_model
from underseal_core import bhttp, cover
from underseal_core.minimal import answer_filter
from underseal_core.ohttp import media
from underseal_gateway.request import model_answer
from underseal_net import server

EVENTS = b"".join(event(f"word {number}") for number in range(40))
NO_ROOM = b'error: {"message":"no room"}\n\n'
REPEAT = b'data: {"type":"response.output_text.done","text":"%b"}\n\n' % (b"x" * 3000)
both_forms = pytest.mark.parametrize("covered", [False, True], ids=["plain", "covered"])


def sending(data, then="end", kind="text/event-stream"):
    async def model(request):
        if then == "end":
            return web.Response(body=data, content_type=kind)
        response = await begin_stream(request)
        await response.write(data)
        if then == "wait":
            await asyncio.Future()
        if then == "reset":
            server.connection_of(request).drop()
        server.abort(request)
        return response

    return model


def broken_stream(sandbox, covered):
    """What a client gets of a stream, which must not end as a whole one."""
    standard = Standard(sandbox)
    fields = [cover.request_field(cover.Mode.STREAM)] * covered
    sealed, opener = standard.seal(message(chat(stream=True), fields=fields), chunked=True)
    url, headers = (
        f"{sandbox.plan.url('relay')}/node-1",
        {"content-type": media.CHUNKED_REQUEST},
    )
    decoder, content, cut = bhttp.ResponseDecoder(), b"", True
    with (
        suppress(httpx.RemoteProtocolError),
        standard.http.stream("POST", url, content=sealed, headers=headers) as response,
    ):
        for piece in response.iter_raw():
            content += decoder.feed(opener.feed(piece))
        cut = False
    assert cut != covered  # Under cover, the relay sees an answer like any other.
    if covered:
        unshaper = cover.Unshaper()
        content = unshaper.feed(content)
        assert unshaper.aborted
    return content


@both_forms
@pytest.mark.parametrize(
    ("rest", "then"),
    [
        (b"", "end"),
        (b"", "close"),
        (b"", "reset"),
        (b'data: {"cho', "end"),
        (NO_ROOM + DONE, "end"),
        (b"data: no room\n\n", "wait"),
    ],
)
def test_every_event_before_a_fault_arrives_and_then_the_fault(shared, covered, rest, then):
    with scripted_model(shared, sending(EVENTS + rest, then)):
        assert broken_stream(shared, covered) == EVENTS


@both_forms
@pytest.mark.parametrize("held", [REPEAT, b'data: {"error":"oom"}\n\n'], ids=["repeat", "error"])
def test_so_do_the_events_that_waited_for_the_end(shared, covered, held):
    with scripted_model(shared, sending(EVENTS + held + DONE, "close")):
        assert broken_stream(shared, covered) == EVENTS + held


@both_forms
def test_a_stream_is_checked_whatever_type_the_server_gives_it(shared, covered):
    with scripted_model(shared, sending(EVENTS + NO_ROOM + DONE, kind="text/plain")):
        assert broken_stream(shared, covered) == EVENTS


def test_the_sdks_raise_on_a_block_that_is_no_event(shared):
    stop = b'event: message_stop\ndata: {"type":"message_stop"}\n\n'
    with (
        scripted_model(shared, sending(EVENTS + NO_ROOM + DONE)),
        underseal.openai_client(shared.service) as client,
        pytest.raises((openai.OpenAIError, underseal.Error), match="broke off"),
    ):
        list(client.chat.completions.create(**chat(stream=True)))
    with (
        scripted_model(shared, sending(NO_ROOM + stop)),
        underseal.anthropic_client(shared.service) as client,
        pytest.raises((anthropic.AnthropicError, underseal.Error), match="broke off"),
    ):
        list(client.messages.create(**chat(stream=True, max_tokens=9)))


def test_the_chat_command_fails_on_it_too(shared):
    command = [sys.executable, "-m", "underseal", "chat", "--service", shared.service, "hello"]
    with scripted_model(shared, sending(EVENTS + NO_ROOM + DONE)):
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "broke off" in done.stderr


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(answer_filter, "MAX_HELD_BYTES", 10_000)
    monkeypatch.setattr(model_answer, "MAX_WHOLE_ANSWER", 10_000)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("stream", [False, True])
def test_a_whole_or_held_answer_past_the_limit_says_so(shared, stream):
    huge = event("x" * 20_000)
    model = sending(huge) if stream else sending(huge[6:], kind="application/json")
    with scripted_model(shared, model), underseal.Client(shared.service, hold=True) as client:
        assert Standard(shared).ask(message(chat(stream=stream))).code == "answer_too_large"
        held = client.post(CHAT, json=chat(stream=stream))
    assert (held.status_code, held.json()["error"]["code"]) == (502, "answer_too_large")


@both_forms
@pytest.mark.parametrize(
    "limit",
    [(answer_filter, "MAX_HELD_BYTES"), (model_answer, "MAX_STREAMED_ANSWER")],
    ids=["event", "all"],
)
def test_a_stream_past_a_limit_says_so_in_an_error_event(shared, monkeypatch, covered, limit):
    monkeypatch.setattr(*limit, 10_000)
    with scripted_model(shared, sending(EVENTS + event("x" * 20_000) + DONE)):
        text, _, error = broken_stream(shared, covered).partition(b"event: error\ndata: ")
    assert text == EVENTS
    assert json.loads(error)["error"]["code"] == "answer_too_large"
