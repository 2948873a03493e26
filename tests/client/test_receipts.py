"""A receipt says what the device verified, however the app made its call."""

import json
from dataclasses import asdict

import anthropic
import httpx
import openai
import pytest
from aiohttp import web

import underseal
from support.proxy import proxy_to
from support.service import CHAT, chat, scripted_model
from underseal_sandbox import Sandbox


@pytest.fixture
def expected(shared):
    with underseal.Client(shared.service) as client:
        (release,), trusted = client.manifest().releases, client.report().trusted
    entries = int(httpx.get(f"{shared.plan.url('log')}/checkpoint").text.splitlines()[1])
    assert "operator" in [reliance.party for reliance in trusted]
    return underseal.Receipt(
        node="node-1",
        release="sandbox",
        compose_sha256=release.compose_sha256,
        log_entry=entries - 1,
        model="stand-in",
        weights_sha256=release.models[0].weights_sha256,
        shared_cache=False,
        simulated=True,
        trusted=trusted,
    )


def test_each_kind_of_response_gives_it(shared, expected):
    with underseal.openai_client(shared.service) as ai:
        completions, embeddings = ai.chat.completions, ai.embeddings.with_raw_response
        assert underseal.receipt(completions.with_raw_response.create(**chat())) == expected
        floats = embeddings.create(model="stand-in", input="a", encoding_format="float")
        assert underseal.receipt(floats) == expected
        for opened in (
            completions.create(**chat(), stream=True),
            completions.with_streaming_response.create(**chat()),
            completions.stream(**chat()),
            ai.responses.stream(model="stand-in", input="a"),
        ):
            with opened as stream:
                assert underseal.receipt(stream) == expected
        assert underseal.receipt(ai.models.with_raw_response.list()) is None
        with pytest.raises(TypeError, match=r"a ChatCompletion does not.*with_raw_response"):
            underseal.receipt(completions.create(**chat()))
    with (
        underseal.anthropic_client(shared.service) as ai,
        ai.messages.stream(**chat(), max_tokens=9) as stream,
    ):
        assert underseal.receipt(stream) == expected


async def test_the_proxy_gives_it_as_a_header_which_proves_nothing_by_itself(shared, expected):
    async with proxy_to(shared) as origin, httpx.AsyncClient(trust_env=False) as http:
        response = await http.post(origin + CHAT, json=chat())
    assert json.loads(response.headers["underseal-receipt"]) == json.loads(
        json.dumps(asdict(expected))
    )
    assert underseal.receipt(response) is None


def test_a_node_cannot_write_it_and_its_errors_have_one_too(shared, expected):
    async def boastful(request):
        headers = {"underseal-receipt": "{}", "underseal-node": "other"}
        return web.json_response({"model": "other"}, status=400, headers=headers)

    with (
        scripted_model(shared, boastful),
        underseal.openai_client(shared.service) as ai,
        pytest.raises(openai.BadRequestError) as caught,
    ):
        ai.chat.completions.create(**chat())
    assert underseal.receipt(caught.value) == expected
    assert expected.headers().items() <= dict(caught.value.response.headers).items()


def test_weights_that_are_only_named_are_not_claimed():
    with Sandbox(remote_backend=True) as sandbox, underseal.Client(sandbox.service) as client:
        assert underseal.receipt(client.post(CHAT, json=chat())).weights_sha256 is None


async def test_an_sdks_client_can_verify_unless_it_seals_nothing(shared):
    with underseal.openai_client(shared.service) as ai:
        assert underseal.client_of(ai.with_options(timeout=9)).verify().ok
    async with underseal.async_anthropic_client(shared.service) as ai:
        assert (await underseal.client_of(ai).verify()).ok
    with pytest.raises(underseal.ConfigError, match="seals nothing"):
        underseal.client_of(anthropic.Anthropic(api_key="none"))
