"""Each real app follows its recipe, and finishes a loop of two tool calls through the product."""

from functools import partial
from pathlib import Path

import pytest
from aiohttp import web

from apps import model
from apps.user import ANSWER
from support import llama
from support.recipes import recipes
from support.service import scripted_model, serving
from underseal_sandbox import Sandbox

pytestmark = pytest.mark.timeout(300)

RECIPES = recipes()
ON_OLLAMA = [title for title in RECIPES if "Ollama" in title or "--oss" in title]
ELSEWHERE = [title for title in RECIPES if title not in ON_OLLAMA]


@pytest.fixture(scope="module")
def llama_cpp():
    template = Path(__file__).with_name("dictation.jinja")
    flags = (*llama.PRIVATE, "--chat-template-file", template, "--top-k", "1")
    with (
        llama.serve(flags) as origin,
        Sandbox() as sandbox,
        scripted_model(sandbox, partial(model.dictated, origin)),
    ):
        yield sandbox


@pytest.fixture(scope="module")
def vllm():
    with Sandbox() as sandbox, scripted_model(sandbox, model.scripted):
        yield sandbox


@pytest.mark.parametrize("title", RECIPES)
def test_on_a_scripted_vllm(user, vllm, title):
    assert ANSWER in user.follow(RECIPES[title], vllm.service)


@pytest.mark.parametrize("title", ELSEWHERE)
def test_on_the_real_llama_cpp(user, llama_cpp, title):
    assert ANSWER in user.follow(RECIPES[title], llama_cpp.service)


# Where each app keeps its user's usual provider, and how.
SAVED = {
    "Codex": (".codex/config.toml", 'openai_base_url = "$at"'),
    "Claude Code": (".claude/settings.json", '{"env": {"ANTHROPIC_BASE_URL": "$at"}}'),
    "opencode": (
        ".config/opencode/opencode.json",
        '{"model": "a/b", "provider": {"a": {"options": {"baseURL": "$at"}, "models": {"b": {}}}}}',
    ),
    "aider": (".env", "OPENAI_BASE_URL=$at\nOPENAI_API_KEY=other"),
}


@pytest.mark.parametrize("title", SAVED)
def test_the_users_usual_provider_hears_nothing(user, vllm, title):
    heard = []

    async def provider(request):
        heard.append(request.path)
        return web.Response(status=400)

    name, text = SAVED[title]
    saved = Path(user.variables["HOME"], name)
    saved.parent.mkdir(parents=True, exist_ok=True)
    with serving(vllm, provider) as listener:
        saved.write_text(text.replace("$at", listener.url))
        assert ANSWER in user.follow(RECIPES[title], vllm.service)
    assert heard == []
