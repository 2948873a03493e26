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
    flags = ("--offline", "--chat-template-file", template, "--top-k", "1")
    with (
        llama.serve(flags) as origin,
        Sandbox() as sandbox,
        scripted_model(sandbox, partial(model.dictated, origin)),
    ):
        yield sandbox


@pytest.fixture(scope="module")
def vllm():
    with Sandbox(server="vllm") as sandbox, scripted_model(sandbox, model.scripted):
        yield sandbox


@pytest.mark.parametrize("title", ELSEWHERE)
def test_on_the_real_llama_cpp(user, llama_cpp, title):
    assert ANSWER in user.follow(RECIPES[title], llama_cpp.service)


# These run their loops unstreamed by default. Each ending takes the place of a recipe's last line.
STREAMED = {
    "Vercel AI": 'const { streamText } = await import("ai");\n'
    "const run = streamText({ model: openai(model), prompt, tools, stopWhen: stepCountIs(5) });\n"
    "console.log(await run.text);",
    "LangChain.js": 'const run = await agent.streamEvents({ messages: prompt }, { version: "v3" });'
    "console.log((await run.output).messages.at(-1).text);",
    "Agents SDK": "import asyncio\nasync def main():\n"
    "    async for _ in (run := Runner.run_streamed(agent, prompt)).stream_events(): pass\n"
    "    print(run.final_output)\nasyncio.run(main())",
    "Pydantic AI": 'agent = Agent(f"openai:{model}", tools=[read])\n'
    "print(agent.run_stream_sync(prompt).get_output())",
}


@pytest.mark.parametrize("server", ["vllm", "llama_cpp"])
@pytest.mark.parametrize("title", STREAMED)
def test_streamed(user, request, server, title):
    start = RECIPES[title].text.rstrip().rpartition("\n")[0]
    recipe = RECIPES[title]._replace(text=f"{start}\n{STREAMED[title]}")
    assert ANSWER in user.follow(recipe, request.getfixturevalue(server).service)


def test_codex_is_served_under_its_vendors_model_names_too(user, llama_cpp):
    """For those it offers other tools: `tool_search`, namespaces and custom tools."""
    codex = RECIPES["Codex"]
    script = f"{codex.text} -m gpt-5.5\n{codex.text} -m gpt-6.3-astra"
    alias = "--model-alias 'gpt-*=stand-in'"
    said = user.follow(codex._replace(text=script), llama_cpp.service, alias).splitlines()
    assert said == [ANSWER, ANSWER]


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
def test_on_a_scripted_vllm_while_the_users_usual_provider_hears_nothing(user, vllm, title):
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


@pytest.mark.parametrize("title", [title for title in RECIPES if title not in SAVED])
def test_the_others_on_a_scripted_vllm(user, vllm, title):
    assert ANSWER in user.follow(RECIPES[title], vllm.service)
