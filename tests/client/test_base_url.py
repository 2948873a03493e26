"""A base URL that leads somewhere is refused, since a framework's other client would go there."""

import inspect

import anthropic
import openai
import pytest

import underseal
from support.service import CHAT, chat, meddling

OLD = "https://alice:hunter2@old.invalid/v1"


@pytest.fixture
def service(shared):
    with meddling(shared) as relay:
        yield relay.service
    assert not relay.posts


async def refused(call):
    async def run():
        if inspect.isawaitable(result := call()):
            await result

    with pytest.raises(underseal.ConfigError, match=r"https://underseal\.invalid/v1") as caught:
        await run()
    assert "hunter2" not in f"{caught.value} {caught.value!r}"


def ask(ai):
    if isinstance(ai, openai.OpenAI | openai.AsyncOpenAI):
        return ai.chat.completions.create(**chat())
    return ai.messages.create(**chat(), max_tokens=9)


@pytest.mark.parametrize("kind", [underseal.Client, underseal.AsyncClient])
@pytest.mark.parametrize(
    "origin",
    [
        "https://alice:hunter2@old.invalid",
        "https://underseal.invalid.old.invalid",
        "https://underseal.invalid@old.invalid",
        "https://a.underseal.invalid",
        "http://underseal.invalid",  # HTTP_PROXY would carry this one in the clear.
    ],
)
async def test_the_clients_refuse_another_origin(service, kind, origin):
    await refused(lambda: kind(service).post(origin + CHAT, json=chat()))
    await refused(lambda: kind(service).get(origin + "/v1/models"))


async def test_a_base_url_that_changes_later_is_seen(service):
    client = underseal.Client(service)
    assert client.build_request("POST", CHAT).url.path == CHAT
    assert client.build_request("GET", "/v1/models").url.path == "/v1/models"
    client.base_url = OLD
    await refused(lambda: client.get("/v1/models"))


@pytest.mark.parametrize("name", ["openai", "async_openai", "anthropic", "async_anthropic"])
async def test_so_do_the_factories_without_a_retry(service, name):
    ai = getattr(underseal, f"{name}_client")(service).with_options(base_url=OLD, max_retries=2)
    sent = []

    async def note(request):
        sent.append(request)

    ai._client.event_hooks = {"request": [note if "async" in name else sent.append]}
    await refused(lambda: ask(ai))
    assert len(sent) == 1


@pytest.mark.parametrize("variable", [False, True])
@pytest.mark.parametrize(
    ("sdk", "kind"),
    [(openai.OpenAI, underseal.Client), (openai.AsyncOpenAI, underseal.AsyncClient)],
)
async def test_and_an_sdk_that_the_app_made(service, monkeypatch, sdk, kind, variable):
    monkeypatch.setenv("OPENAI_BASE_URL", OLD)
    ai = sdk(api_key="k", http_client=kind(service), base_url=None if variable else OLD)
    await refused(lambda: ask(ai))


@pytest.mark.parametrize("name", ["Anthropic", "AsyncAnthropic"])
async def test_and_one_on_a_factorys_transport(service, monkeypatch, name):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", OLD)
    factory = underseal.async_anthropic_client if "Async" in name else underseal.anthropic_client
    ai = getattr(anthropic, name)(api_key="k", http_client=factory(service)._client)
    await refused(lambda: ask(ai))


def test_the_base_url_that_the_error_gives_works(shared):
    with underseal.Client(shared.service) as client:
        ai = openai.OpenAI(api_key="k", http_client=client, base_url="https://UNDERSEAL.invalid/v1")
        assert "hello" in ask(ai).choices[0].message.content
