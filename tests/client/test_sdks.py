"""The official SDKs, changed by one line."""

import asyncio
import base64
import json
import pickle

import anthropic
import openai
import pydantic
import pytest
from aiohttp import web

import underseal
from support.generated import png
from support.proxy import proxy_to
from support.service import CHAT, chat, meddling, scripted_model, sealed_reply
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING

ASK = chat("marmalade")
ANSWER = GREETING + "marmalade"
PICTURE = base64.b64encode(png(1, 1)).decode()


def openai_stream(ai):
    chunks = ai.chat.completions.create(**ASK, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def anthropic_stream(ai):
    with ai.messages.stream(**ASK, max_tokens=50) as stream:
        return "".join(stream.text_stream)


SDKS = pytest.mark.parametrize(
    ("factory", "stream", "sdk"),
    [
        (underseal.openai_client, openai_stream, openai),
        (underseal.anthropic_client, anthropic_stream, anthropic),
    ],
    ids=["openai", "anthropic"],
)


def last(sandbox):
    return sandbox.parties["model"].received[-1]


def test_openai(shared):
    with underseal.openai_client(shared.service) as ai:
        assert type(ai) is openai.OpenAI
        assert [model.id for model in ai.models.list()] == ["stand-in"]
        assert ai.chat.completions.create(**ASK).choices[0].message.content == ANSWER
        assert openai_stream(ai) == ANSWER
        assert ai.responses.create(model="stand-in", input="marmalade").output_text == ANSWER
        with ai.responses.stream(model="stand-in", input="marmalade") as stream:
            assert stream.get_final_response().output_text == ANSWER
        assert len(ai.embeddings.create(model="stand-in", input=["a", "b"]).data) == 2

        heard = ai.audio.transcriptions.create(model="stand-in", file=("ada.wav", bytes(999)))
        assert "999 bytes of audio" in heard.text
        assert b"ada" not in last(shared).body

        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{PICTURE}"}}
        ai.chat.completions.create(**chat([image]))
        assert PICTURE.encode() in last(shared).body
        with pytest.raises(openai.BadRequestError, match="image_url"):
            ai.chat.completions.create(**chat([{**image, "image_url": {"url": "https://a.test"}}]))


def test_anthropic(shared):
    with underseal.anthropic_client(shared.service) as ai:
        assert type(ai) is anthropic.Anthropic
        assert [model.id for model in ai.models.list()] == ["stand-in"]
        assert ai.messages.create(**ASK, max_tokens=50).content[0].text == ANSWER
        assert ai.beta.messages.create(**ASK, max_tokens=50).content[0].text == ANSWER
        assert anthropic_stream(ai) == ANSWER
        assert ai.messages.count_tokens(**ASK).input_tokens > 0


async def test_both_async_clients(shared):
    async with underseal.async_openai_client(shared.service) as ai:
        assert type(ai) is openai.AsyncOpenAI
        chunks = await ai.chat.completions.create(**ASK, stream=True)
        assert "".join([c.choices[0].delta.content or "" async for c in chunks]) == ANSWER
    async with underseal.async_anthropic_client(shared.service) as ai:
        assert type(ai) is anthropic.AsyncAnthropic
        async with ai.messages.stream(**ASK, max_tokens=50) as stream:
            assert await stream.get_final_text() == ANSWER


def test_ollamas_native_routes(shared):
    with underseal.Client(shared.service) as client:
        lines = [json.loads(line) for line in client.post("/api/chat", json=ASK).iter_lines()]
        assert "".join(line["message"]["content"] for line in lines) == ANSWER
        assert client.get("/api/tags").json()["models"][0]["name"] == "stand-in"


class Place(pydantic.BaseModel):
    user: str
    url: str


def test_tool_calls_and_structured_output(shared):
    asked, place = [], Place(user="ada", url="https://a.test")

    async def model(request):
        asked.append(await request.json())
        function = {"name": "Place", "arguments": place.model_dump_json()}
        message = {
            "role": "assistant",
            "content": place.model_dump_json(),
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }
        choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
        return web.json_response({"choices": [choice], "system_fingerprint": "b9222"})

    tools = [openai.pydantic_function_tool(Place)]
    with scripted_model(shared, model), underseal.openai_client(shared.service) as ai:
        answer = ai.chat.completions.parse(**ASK, tools=tools, response_format=Place)
        result = {"role": "tool", "tool_call_id": "1", "content": "done"}
        called = ai.chat.completions.create(**ASK, tools=tools).choices[0].message
        ai.chat.completions.create(model="stand-in", messages=[*ASK["messages"], called, result])
    message = answer.choices[0].message
    assert message.parsed == message.tool_calls[0].function.parsed_arguments == place
    assert answer.system_fingerprint is None
    assert asked[0]["tools"] == tools
    assert asked[2]["messages"][-1] == result | {"tool_call_id": "call00001"}


def test_anthropics_tool_runner_falls_back_to_whole_conversations(shared):
    asked = []

    @anthropic.beta_tool
    def weather(city: str) -> str:
        """Looks outside."""
        return f"sunny in {city}"

    async def model(request):
        asked.append(await request.json())
        call = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Bath"}}
        content, end = ([call], "tool_use") if len(asked) == 1 else ([], "end_turn")
        message = {"id": "m", "role": "assistant", "content": content, "stop_reason": end}
        return web.json_response(message | {"usage": {"input_tokens": 1, "output_tokens": 1}})

    with scripted_model(shared, model), underseal.anthropic_client(shared.service) as ai:
        ai.beta.messages.tool_runner(**ASK, max_tokens=50, tools=[weather]).until_done()
    assert [len(request["messages"]) for request in asked] == [1, 3]
    assert "sunny in Bath" in json.dumps(asked[1])


def test_two_users_sending_one_prompt_are_the_same_to_the_model(shared, monkeypatch):
    seen = []
    for name in ("ada", "grace"):
        for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
            monkeypatch.setenv(variable, name)
        with underseal.openai_client(shared.service) as ai:
            ai.with_options(api_key=name, timeout=len(name) * 10).chat.completions.create(
                **ASK,
                user=name,
                metadata={"who": name},
                prompt_cache_key=name,
                extra_headers={"traceparent": name, "cookie": name},
            )
        seen.append(last(shared))
    with underseal.Client(shared.service) as client:
        client.post(CHAT, content=json.dumps(dict(reversed(ASK.items())), indent=4))
    assert seen[0] == seen[1] == last(shared)


@SDKS
def test_a_failed_verification_reaches_the_caller_once(factory, stream, sdk):
    with (
        Sandbox(fault="forged-quote") as sandbox,
        meddling(sandbox) as relay,
        factory(relay.service) as ai,
        pytest.raises(underseal.VerificationError, match="hardware check failed") as caught,
    ):
        stream(ai.with_options(max_retries=2))
    assert caught.value.check == pickle.loads(pickle.dumps(caught.value)).check == "hardware"
    assert len(relay.posts) == 1


async def test_an_apps_own_anthropic_client_answers_and_hides_no_failure(shared):
    settings = {"base_url": "https://underseal.invalid", "api_key": "unused"}
    sealed = underseal.AsyncHttpx2Client(shared.service)
    async with anthropic.AsyncAnthropic(http_client=sealed, **settings) as ai:
        assert (await ai.messages.create(**ASK, max_tokens=50)).content[0].text == ANSWER
    with anthropic.Anthropic(http_client=underseal.Httpx2Client(shared.service), **settings) as ai:
        assert anthropic_stream(ai) == ANSWER
        with pytest.raises(underseal.VerificationError, match="model check failed"):
            ai.messages.create(**ASK | {"model": "other"}, max_tokens=50)


@SDKS
@pytest.mark.parametrize("lost", [17, 5000])
def test_a_cut_stream_raises_even_after_its_last_event(shared, factory, stream, sdk, lost):
    async def cut(post, request):
        return None if post.is_challenge else sealed_reply((await relay.fetch(post))[:-lost])

    with (
        meddling(shared, cut) as relay,
        factory(relay.service) as ai,
        pytest.raises(underseal.Truncated) as caught,
    ):
        stream(ai)
    assert isinstance(caught.value, sdk.APIConnectionError)


@SDKS
def test_a_relays_error_is_not_retried_and_fits_the_apps_old_handlers(shared, factory, stream, sdk):
    async def refuse(post, request):
        return None if post.is_challenge else web.Response(status=503)

    with (
        meddling(shared, refuse) as relay,
        factory(relay.service) as ai,
        pytest.raises(sdk.APIConnectionError, match=r"relay answered 503.*unauth") as caught,
    ):
        stream(ai)
    assert isinstance(caught.value, underseal.RelayError)
    assert len(relay.sealed) == 1


@SDKS
def test_a_models_error_is_the_sdks_own_and_is_not_retried(shared, factory, stream, sdk):
    asked = []

    async def model(request):
        asked.append(request)
        return web.json_response({"error": {"message": "busy"}}, status=503)

    with (
        scripted_model(shared, model),
        factory(shared.service) as ai,
        pytest.raises(sdk.APIStatusError, match="busy"),
    ):
        stream(ai)
    assert len(asked) == 1


@SDKS
def test_a_timeout_is_the_sdks_own(shared, factory, stream, sdk):
    async def model(request):
        await asyncio.Future()

    with (
        scripted_model(shared, model),
        factory(shared.service) as ai,
        pytest.raises(sdk.APITimeoutError),
    ):
        stream(ai.with_options(timeout=0.3))


@SDKS
def test_no_variable_makes_a_prompt_or_a_key_leave_unsealed(
    shared, monkeypatch, factory, stream, sdk
):
    with meddling(shared) as listener:
        for name in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "all_proxy"):
            monkeypatch.setenv(name, listener.url)
        for vendor in ("OPENAI", "ANTHROPIC"):
            monkeypatch.setenv(f"{vendor}_BASE_URL", listener.url)
            monkeypatch.setenv(f"{vendor}_API_KEY", "sk-real")
            monkeypatch.setenv(f"{vendor}_CUSTOM_HEADERS", "x-who: sk-real")
        monkeypatch.setenv("ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE", "content")
        with factory(shared.service) as ai:
            assert stream(ai) == ANSWER
            assert ai.base_url.host == "underseal.invalid"
            assert ai.api_key != "sk-real"
            assert sdk is openai or not ai.open_telemetry["traces"]["enabled"]
    assert not listener.posts
    assert "sk-real" not in repr(last(shared))


@SDKS
@pytest.mark.parametrize("proxied", [False, True])
async def test_a_models_retry_after_reaches_the_app(shared, factory, stream, sdk, proxied):
    async def full(request):
        return web.json_response({}, status=429, headers={"retry-after": "7"})

    with scripted_model(shared, full):
        async with proxy_to(shared) as origin:
            plain = {"api_key": "none", "max_retries": 0}
            base = f"{origin}/v1" if sdk is openai else origin
            ai = sdk.Client(base_url=base, **plain) if proxied else factory(shared.service)
            with ai, pytest.raises(sdk.RateLimitError) as caught:
                await asyncio.to_thread(stream, ai)
    assert caught.value.response.headers["retry-after"] == "10"
    assert "x-should-retry" not in caught.value.response.headers
