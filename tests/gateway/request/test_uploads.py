"""Unfinished uploads beside honest prompts, with and without tokens."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import httpx
import pytest
from aiohttp import StreamReader, web

from support import wire
from support.service import Standard, chat, message, prompts, scripted_model, wait_until
from support.tokens import header, prompt_with, token_for
from underseal_core.cover import padding
from underseal_core.ohttp import media
from underseal_gateway.request import exchange, memory
from underseal_gateway.tokens import repeats
from underseal_sandbox import Sandbox

MIB = 1 << 20


@pytest.fixture(scope="module")
def paid():
    with Sandbox(nodes=1, tokens=True) as sandbox:
        yield sandbox


def prompt(size, token=None, **options):
    fields = [("authorization", token)] if token else []
    return message(chat("x" * size), fields=fields, **options)


class Upload:
    """A request of which the gateway has read all but the last byte."""

    def __init__(self, standard, end, last, opener):
        self.end, self._standard, self._last, self._opener = end, standard, last, opener

    async def finish(self):
        self.end.send(self._last)
        return await self.answer()

    async def answer(self):
        async with asyncio.timeout(20):
            await self.end.message()
        response = httpx.Response(self.end.status, content=self.end.content)
        if self.end.status != 200:
            return response.json()["code"]
        self.opened = self._standard.open(response, self._opener)
        return self.opened.code or "served"


@pytest.fixture
def budgets(monkeypatch):
    """Holds the gateway's budget, once it has had a request."""
    found, init = set(), memory.Share.__init__
    monkeypatch.setattr(memory.Share, "__init__", lambda s, b, p: (found.add(b), init(s, b, p))[1])
    monkeypatch.setattr(memory, "MAX_BUFFERED", 4 * MIB)
    return found


@pytest.fixture
async def begin(monkeypatch, budgets):
    async def upload(sandbox, inner, chunked=True):
        standard = Standard(sandbox)
        sealed, opener = standard.seal(inner, chunked=chunked)
        kind = media.CHUNKED_REQUEST if chunked else media.REQUEST
        line = f"POST {httpx.URL(standard.url).path}"
        post = wire.request(line, f"Content-Type: {kind}", body=sealed)
        waiting.clear()
        end = await wire.connect(standard.url, post[:-1])
        stack.callback(end.close)
        await wire.until(lambda: len(sealed) - 1 in waiting)
        return Upload(standard, end, post[-1:], opener)

    def waits(content):
        waiting.append(content.total_bytes)
        return readany(content)

    waiting, readany = [], StreamReader.readany
    monkeypatch.setattr(StreamReader, "readany", waits)
    with ExitStack() as stack:
        yield upload
    await wire.until(lambda: not used(budgets))


def used(budgets):
    return sum(each.used for each in budgets)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(
    ("crowd", "size"), [(4, 200_000), (4, 2 * MIB), (16, MIB // 2)], ids=["small", "large", "many"]
)
async def test_unfinished_uploads_do_not_shut_out_a_prompt(
    shared, begin, crowd, size, chunked, monkeypatch
):
    monkeypatch.setattr(memory, "BRISK_TIME", 0.3)
    each = 4 * MIB // crowd + memory.FREE - 8192
    uploads = [await begin(shared, prompt(each), chunked) for _ in range(crowd)]
    await asyncio.sleep(0.5 if size > each else 0.3)  # They give way once they have stalled.
    assert Standard(shared).ask(prompt(size), chunked=True).status == 200
    assert await uploads[0].answer() == "overloaded"
    assert await uploads[-1].finish() == "served"


async def test_an_upload_without_a_good_token_holds_nothing(paid, begin, budgets):
    spent = token_for(paid.plan)
    assert Standard(paid).ask(prompt_with(spent)).status == 200
    before = len(prompts(paid))
    for token, code in (
        (None, "token_required"),
        (header(), "token_invalid"),
        (spent, "token_spent"),
    ):
        upload = await begin(paid, prompt(MIB, token, path="/v1/messages"))
        assert used(budgets) == 0
        # Only at the end, or the relay would learn that the fault is in the head.
        assert not upload.end.reader._buffer
        assert await upload.finish() == code
        assert "www-authenticate" in upload.opened.fields
        assert upload.opened.content.startswith(b'{"type":"error"')
    assert len(prompts(paid)) == before


async def test_an_upload_with_no_valid_head_holds_nothing(paid, begin, budgets):
    upload = await begin(paid, b"not binary HTTP".ljust(MIB))
    assert used(budgets) == 0
    assert await upload.finish() == "bad_request"


async def test_a_token_holds_room_for_one_upload_and_outlasts_its_failure(paid, begin, budgets):
    inner = prompt(MIB, token_for(paid.plan))
    first = await begin(paid, inner)
    held = used(budgets)
    assert held > MIB - memory.FREE
    for _ in range(2):
        other = await begin(paid, inner)
        assert used(budgets) == held
        assert await other.finish() == "token_spent"
    first.end.close()
    await wire.until(lambda: not used(budgets))
    assert Standard(paid).ask(inner, chunked=True).status == 200


async def test_a_token_is_still_held_while_its_request_waits_to_be_parsed(paid, begin, budgets):
    inner, go = prompt(MIB, token_for(paid.plan)), threading.Event()
    exchange._CHECKER.submit(go.wait, 60)
    try:
        first = await begin(paid, inner)
        answer = asyncio.create_task(first.finish())
        await wire.until(lambda: not exchange._CHECKER._work_queue.empty())
        held = used(budgets)
        second = await begin(paid, inner)
        assert used(budgets) == held
    finally:
        go.set()
    assert [await answer, await second.finish()] == ["served", "token_spent"]


async def test_a_token_after_a_long_head_is_found(paid, begin):
    fields = [("filler", "x" * 64_000), ("authorization", token_for(paid.plan))]
    assert await (await begin(paid, message(chat("x" * MIB), fields=fields))).finish() == "served"


async def test_a_whole_request_gets_only_the_room_that_no_token_needs(paid, begin):
    """Its token cannot be read before its last byte."""
    standard = Standard(paid)
    older = await begin(paid, prompt(3 * MIB, token_for(paid.plan)))
    response = standard.post(standard.seal(prompt(2 * MIB))[0])
    assert (response.status_code, response.json()["code"]) == (503, "overloaded")
    assert await older.finish() == "served"

    whole = await begin(paid, prompt(MIB), chunked=False)
    assert standard.ask(prompt(7 * MIB // 2, token_for(paid.plan)), chunked=True).status == 200
    assert await whole.answer() == "overloaded"
    assert standard.ask(prompt(2 * MIB, token_for(paid.plan))).status == 200


@pytest.mark.parametrize("size", [1, MIB])
def test_a_whole_request_with_no_token_is_not_parsed(paid, size):
    assert Standard(paid).ask(message(chat("x" * size, model="other"))).code == "token_required"


def test_only_a_signed_token_brings_a_short_request_to_the_checking_thread(paid, monkeypatch):
    def ask(token, grammar='root ::= "a"'):
        return Standard(paid).ask(message(chat(grammar=grammar), fields=[("authorization", token)]))

    checker, good = Mock(wraps=exchange._SHORT_CHECKER), token_for(paid.plan)
    monkeypatch.setattr(exchange, "_SHORT_CHECKER", checker)
    assert [ask("").code, ask(header()).code] == ["token_required", "token_invalid"]
    checker.submit.assert_not_called()
    assert ask(good, "no grammar").code == "unsupported_field"
    checker.submit.assert_called_once()
    assert ask(good).status == 200


@pytest.mark.parametrize("spent", [False, True])
def test_a_token_that_keeps_coming_cannot_fill_the_checking_threads_queue(paid, spent):
    def ask(token, grammar="no grammar"):
        return Standard(paid).ask(message(chat(grammar=grammar), fields=[("authorization", token)]))

    worn, go, checker = token_for(paid.plan), threading.Event(), exchange._SHORT_CHECKER
    assert not spent or ask(worn, 'root ::= "a"').status == 200
    checker.submit(go.wait, 60)
    with ThreadPoolExecutor() as pool:
        try:
            waiting = [pool.submit(ask, worn) for _ in range(repeats.FREE_CHECKS + 1)]
            wait_until(lambda: checker._work_queue.qsize() == len(waiting))
            assert ask(worn).code == "overloaded"
            waiting.append(pool.submit(ask, token_for(paid.plan)))
            wait_until(lambda: checker._work_queue.qsize() == len(waiting))
        finally:
            go.set()
    assert {each.result().code for each in waiting} == {"unsupported_field"}
    assert ask(worn, 'root ::= "a"').code == ("token_spent" if spent else None)


def test_a_prompt_at_the_model_holds_no_room_for_what_was_dropped_from_it(paid, budgets):
    async def model(request):
        held.append(used(budgets))
        return web.json_response({})

    held, fields = [], [("authorization", token_for(paid.plan))]
    with scripted_model(paid, model):
        inner = message(chat("x" * MIB, metadata="x" * 2 * MIB), fields=fields)
        assert Standard(paid).ask(inner, chunked=True).status == 200
    assert held == [padding.size_class(MIB) - memory.FREE]


def swelling(token, times):
    """Returns a short prompt whose schema the gateway writes out at 20 kB `times` over."""
    properties = {f"p{number}": {"allOf": [{"$ref": "#/$defs/a"}]} for number in range(times)}
    schema = {"$defs": {"a": {"description": "x" * 20_000}}, "properties": properties}
    tools = [{"function": {"name": "f", "parameters": schema}}]
    return message(chat(tools=tools), fields=[("authorization", token)])


def test_a_prompt_holds_room_for_what_it_has_grown_to(paid, budgets, monkeypatch):
    async def model(request):
        held.append(used(budgets))
        sizes.append(request.content_length)
        return web.json_response({})

    held, sizes, token = [], [], token_for(paid.plan)
    monkeypatch.setattr(memory, "MAX_BUFFERED", MIB)
    with scripted_model(paid, model):
        assert Standard(paid).ask(swelling(token, 90), chunked=True).code == "overloaded"
        assert Standard(paid).ask(swelling(token, 40), chunked=True).status == 200
    assert held == [padding.size_class(sizes[0]) - memory.FREE]


def watch_taking(monkeypatch, budgets):
    """Returns a list of the room in use before and after each share takes more."""

    def watched(share, size):
        seen.append(used(budgets))
        take(share, size)
        seen.append(used(budgets))

    seen, take = [], memory.Share.take
    monkeypatch.setattr(memory.Share, "take", watched)  # Its callers can be compiled.
    return seen


def test_an_answer_holds_room_for_the_tools_that_it_turns_back(paid, budgets, monkeypatch):
    async def model(request):
        held.clear()
        return web.json_response({"text": "x" * 100_000})

    held = watch_taking(monkeypatch, budgets)
    tools = [{"type": "custom", "name": f"t{number}"} for number in range(1000)]
    asked = {"model": "stand-in", "input": "hello", "tools": tools, "tool_choice": tools[0]}
    inner = message(asked, "/v1/responses", fields=[("authorization", token_for(paid.plan))])
    with scripted_model(paid, model):
        assert Standard(paid).ask(inner, chunked=True).status == 200
    # One class for both, or the room that is left would tell the number of tools.
    sizes = (512_000, 612_000)
    assert [held[0], held[-1]] == [padding.size_class(size) - memory.FREE for size in sizes]


def test_the_room_that_is_left_tells_only_size_classes(paid, budgets, monkeypatch):
    """A relay or a host can measure that room to the byte, with uploads of its own."""

    async def model(request):
        of_prompts.append(used(budgets))
        held.clear()
        return web.json_response({"text": "x" * length})

    of_prompts, of_answers, held = [], [], watch_taking(monkeypatch, budgets)
    with scripted_model(paid, model):
        for length in (200_000, 201_000):
            inner = padding.pad(prompt(length, token_for(paid.plan)))
            assert Standard(paid).ask(inner, chunked=True).status == 200
            of_answers.append(held[-1])
            wait_until(lambda: not used(budgets))
    assert of_prompts + of_answers == [padding.size_class(200_000) - memory.FREE] * 4
