"""The official SDKs, checking every answer against their types, talk to the stand-in through the
table and the answer filter, as they do in a gateway."""

import asyncio
import json

import aiohttp
import anthropic
import httpx2
import openai
import pydantic
import pytest

from underseal_core import minimal
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server
from underseal_sandbox.parties import model_answers
from underseal_sandbox.parties.model import GREETING, NAME, StandIn

# The OpenAI SDK marks Completions and translations so, but model servers still offer them.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

MODEL = Model(NAME, "0" * 64, "llama.cpp")
HELLO = [{"role": "user", "content": "héllo  there\n"}]
REPLY = GREETING + "héllo  there\n"


@pytest.fixture
def model():
    return StandIn()


@pytest.fixture
async def session(model, aiohttp_raw_server):
    server = await aiohttp_raw_server(model.handle)
    async with aiohttp.ClientSession(server.make_url("/")) as session:
        yield session


@pytest.fixture
async def http(session):
    async def forward(request):
        target = request.url.raw_path.decode()
        call = minimal.parse(request.method, target, request.headers.items(), request.content)
        asks = isinstance(call, minimal.Call)
        fields, body = for_server(call, MODEL)[:2] if asks else ([], b"")
        async with session.request(request.method, call.path, headers=fields, data=body) as reply:
            kept = minimal.AnswerFilter(
                call.path, reply.status, reply.content_type, stream=asks and call.stream
            )
            content = kept.feed(await reply.read()) + kept.finish()
        headers = {"content-type": kept.content_type}
        return httpx2.Response(reply.status, headers=headers, content=content)

    transport = httpx2.MockTransport(forward)
    async with httpx2.AsyncClient(transport=transport, base_url="https://x.invalid") as client:
        yield client


@pytest.fixture
def ai(http):
    return openai.AsyncOpenAI(api_key="k", base_url="https://x.invalid/v1", http_client=http)


@pytest.fixture
def claude(http):
    return anthropic.AsyncAnthropic(api_key="k", base_url="https://x.invalid", http_client=http)


def valid(answer):
    return type(answer).model_validate(answer.to_dict())


def test_every_route_has_an_answer():
    assert set(model_answers.WHOLE) == set(ROUTES)
    streaming = {path for path, route in ROUTES.items() if route.streams is not None}
    assert set(model_answers.STREAMED) == streaming


async def test_chat(ai):
    whole = valid(await ai.chat.completions.create(model=NAME, messages=HELLO))
    assert whole.choices[0].message.content == REPLY
    assert whole.system_fingerprint is None
    # An app sends the answer back in the next turn, as the object or as a dictionary.
    message = whole.choices[0].message
    turns = [{"role": "user", "content": "earlier"}, message, message.model_dump(), *HELLO]
    stream = await ai.chat.completions.create(
        model=NAME, messages=turns, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = [valid(chunk) async for chunk in stream]
    pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
    assert "".join(pieces) == REPLY
    assert "héllo  " in pieces
    assert last.usage.prompt_tokens == 2


async def test_completions(ai):
    whole = valid(await ai.completions.create(model=NAME, prompt="hi"))
    assert whole.choices[0].text == GREETING + "hi"
    stream = await ai.completions.create(model=NAME, prompt=["hi"], stream=True)
    assert "".join([chunk.choices[0].text async for chunk in stream]) == GREETING + "hi"


async def test_responses(ai):
    whole = valid(await ai.responses.create(model=NAME, input="hi"))
    assert whole.output_text == GREETING + "hi"
    async with ai.responses.stream(model=NAME, input=[*whole.output, *HELLO]) as stream:
        final = await stream.get_final_response()
    assert final.output_text == REPLY
    stream = await ai.responses.create(model=NAME, input=[*final.output, *HELLO], stream=True)
    assert "".join([getattr(valid(event), "delta", "") async for event in stream]) == REPLY


async def test_messages(claude):
    asked = {"model": NAME, "max_tokens": 99}
    whole = valid(await claude.messages.create(**asked, messages=HELLO))
    assert whole.content[0].text == REPLY
    async with claude.beta.messages.stream(**asked, messages=HELLO) as stream:
        final = await stream.get_final_message()
    turns = [*HELLO, {"role": "assistant", "content": final.content}, *HELLO]
    stream = await claude.messages.create(**asked, messages=turns, stream=True)
    assert [valid(event).type async for event in stream][-1] == "message_stop"
    assert final.content[0].text == REPLY
    assert (await claude.beta.messages.count_tokens(model=NAME, messages=HELLO)).input_tokens == 2


async def test_what_the_sdks_derive_from_a_class_passes(ai, claude, model):
    class Weather(pydantic.BaseModel):
        url: str
        city: str

    tool = openai.pydantic_function_tool(Weather)
    asked = {"model": NAME, "tools": [tool]}
    await ai.chat.completions.parse(**asked, messages=HELLO)
    await ai.responses.parse(**asked, input=HELLO)
    tools = [{"name": "weather", "input_schema": anthropic.transform_schema(Weather)}]
    await claude.messages.create(model=NAME, max_tokens=9, messages=HELLO, tools=tools)
    assert len(model.received) == 3
    for received in model.received:
        assert received.body.index(b'"url"') < received.body.index(b'"city"')


async def test_embeddings(ai, http):
    packed = valid(await ai.embeddings.create(model=NAME, input=["a", "b", "a"]))
    first, second, third = [item.embedding for item in packed.data]
    assert first == third != second
    plain = await ai.embeddings.create(model=NAME, input="a", encoding_format="float")
    assert plain.data[0].embedding == pytest.approx(first)
    native = await http.post("/api/embed", json={"model": NAME, "input": "a"})
    assert native.json()["embeddings"] == [plain.data[0].embedding]


async def test_audio(ai):
    asked = {"model": NAME, "file": ("alice.wav", b"RIFF\r\n--")}
    heard = GREETING + "8 bytes of audio"
    assert (await ai.audio.transcriptions.create(**asked, temperature=0.5)).text == heard
    assert (await ai.audio.translations.create(**asked)).text == heard
    assert heard in await ai.audio.transcriptions.create(**asked, response_format="srt")
    verbose = await ai.audio.transcriptions.create(
        **asked, response_format="verbose_json", timestamp_granularities=["word", "segment"]
    )
    assert valid(verbose).text == heard
    stream = await ai.audio.transcriptions.create(**asked, stream=True)
    assert [valid(event) async for event in stream][-1].text == heard


async def test_listings(ai, claude, http):
    for sdk in (ai, claude):
        assert [valid(entry).id async for entry in sdk.models.list()] == [NAME]
        assert valid(await sdk.models.retrieve(NAME)).id == NAME
    assert (await http.get("/api/tags")).json()["models"][0]["model"] == NAME


async def test_rerank_and_score(http):
    documents = ["no match", "red apple"]
    asked = {"model": NAME, "query": "red", "documents": documents, "top_n": 1}
    assert (await http.post("/v1/rerank", json=asked)).json()["results"][0]["index"] == 1
    scored = await http.post(
        "/v1/score", json={"model": NAME, "text_1": "red", "text_2": documents}
    )
    assert [item["score"] for item in scored.json()["data"]] == [0, 1]
    unasked = await http.post("/v1/score", json={"model": NAME, "queries": [], "text_2": "a"})
    assert unasked.json()["data"][0]["score"] == 0


async def test_ollama_streams_unless_told_not_to(http):
    streamed = await http.post("/api/chat", json={"model": NAME, "messages": HELLO})
    lines = [json.loads(line) for line in streamed.iter_lines()]
    assert len(lines) > 2
    assert "".join(line["message"]["content"] for line in lines) == REPLY
    whole = await http.post("/api/generate", json={"model": NAME, "prompt": "hi", "stream": False})
    assert whole.json()["response"] == GREETING + "hi"


async def test_a_long_prompt_comes_back_whole_in_few_pieces(http):
    prompt = "word " * 200_000
    streamed = await http.post("/api/generate", json={"model": NAME, "prompt": prompt})
    pieces = [json.loads(line)["response"] for line in streamed.iter_lines()]
    assert "".join(pieces) == GREETING + prompt
    assert len(pieces) < 300


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_stops_it(model, session, stream):
    model.delay = 3600
    asked = {"model": NAME, "prompt": "hi", "stream": stream}

    async def ask():
        async with session.post("/api/generate", json=asked) as reply:
            await reply.read()

    asking = asyncio.create_task(ask())
    while not model.active:
        await asyncio.sleep(0.01)
    asking.cancel()
    while model.active:
        await asyncio.sleep(0.01)
    (received,) = model.received
    assert (received.method, received.path) == ("POST", "/api/generate")
    assert (received.peer, json.loads(received.body)) == ("127.0.0.1", asked)


async def test_the_record_is_bounded(model, session, monkeypatch):
    monkeypatch.setattr("underseal_sandbox.parties.model._MAX_RECORDS", 3)
    monkeypatch.setattr("underseal_sandbox.parties.model._MAX_RECORDED_BYTES", 100)
    for body in [b"1", b"2", b"3", b"4"]:
        assert (await session.post("/other", data=body)).status == 404
    assert [received.body for received in model.received] == [b"2", b"3", b"4"]
    for body in [b"x" * 200, b"5"]:
        await session.post("/other", data=body)
    assert [received.body for received in model.received] == [b"5"]
