"""Telling which server a backend is. tests/servers asks the real ones."""

import pytest
from aiohttp import web
from typer.testing import CliRunner

import underseal
from support.service import CHAT, chat, scripted_model
from underseal_core.errors import ConfigError
from underseal_sandbox import Sandbox
from underseal_sandbox.cli.main import app
from underseal_sandbox.parties.model import StandIn
from underseal_sandbox.served import served


@pytest.fixture
def ollama(sandbox):
    model = StandIn()

    async def handle(request):
        if request.path == "/":
            return web.Response(text="Ollama is running")
        return await model.handle(request)

    with scripted_model(sandbox, handle):
        yield sandbox.plan.url("model")


def test_ollamas_shared_cache_needs_the_apps_consent(ollama):
    with Sandbox(backend=ollama) as sandbox:
        with (
            underseal.Client(sandbox.service) as http,
            pytest.raises(underseal.Error, match="cache"),
        ):
            http.post(CHAT, json=chat())
        with underseal.Client(sandbox.service, allow_shared_cache=True) as http:
            assert http.post(CHAT, json=chat()).is_success


def test_and_the_demos(ollama):
    demo = ["demo", "--backend", ollama]
    assert "cache" in str(CliRunner().invoke(app, demo).exception)
    assert "You said" in CliRunner().invoke(app, [*demo, "--allow-shared-cache"]).output


def test_a_wrong_label_is_refused(ollama):
    with pytest.raises(ConfigError, match="is ollama, but --server says vllm"):
        served(ollama, None, "vllm")


def test_a_server_that_does_not_answer_is_what_the_options_say(port):
    origin = f"http://127.0.0.1:{port}"
    assert served(origin, "m", "vllm") == ("m", "vllm", None)
    with pytest.raises(ConfigError, match="lists no model"):
        served(origin, None, None)
