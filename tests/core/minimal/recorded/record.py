"""Records what real SDKs send for four tasks, and prints `requests.json`.

Install the packages that `requests.json` names, and copy `record.mjs` beside `node_modules`. The
SDKs may call home, so run this with no network but loopback, and a clean environment:

    unshare -rn sh -c 'ip link set lo up; env -i PATH=/usr/bin PYTHON record.py FOLDER/record.mjs'
"""

import json
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib.metadata import version

SYSTEM, ASK, RESULT = "Be brief.", "What is the weather in Paris?", "Sunny"
ABOUT, CITY = "Tells the weather.", {"city": "Paris"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
USER = {"role": "user", "content": ASK}
CHAT = [{"role": "system", "content": SYSTEM}, USER]
seen = {}


def answer(path):
    """A model's answer in the route's form: a call of the tool."""
    call, head = {"name": "weather", "arguments": json.dumps(CITY)}, {"id": "1", "model": "m"}
    if path == "/v1/responses":
        item = {"type": "function_call", "id": "fc_7", "call_id": "call_7", "status": "completed"}
        return {**head, "object": "response", "created_at": 1, "output": [item | call]}
    if path == "/v1/messages":
        block = {"type": "tool_use", "id": "call_7", "name": "weather", "input": CITY}
        usage = {"input_tokens": 1, "output_tokens": 1}
        head |= {"type": "message", "role": "assistant", "stop_reason": "tool_use"}
        return {**head, "content": [block], "usage": usage}
    if path == "/api/chat":
        calls = [{"function": {"name": "weather", "arguments": CITY}}]
        return {"model": "m", "message": {"role": "assistant", "content": "", "tool_calls": calls}}
    calls = [{"id": "call_7", "type": "function", "function": call}]
    message = {"role": "assistant", "content": None, "tool_calls": calls}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls"}
    return {**head, "object": "chat.completion", "created": 1, "choices": [choice]}


class Recorder(BaseHTTPRequestHandler):
    """Keeps the last request of each SDK and task. It answers only a tool task's first."""

    def do_POST(self):
        _, sdk, task, path = self.path.split("/", 3)
        path, body = "/" + path, self.rfile.read(int(self.headers["content-length"])).decode()
        seen.setdefault(f"{path.partition('?')[0]} {task}", {})[sdk] = body
        calls = task == "tool" and RESULT not in body
        reply = json.dumps(answer(path.partition("?")[0]) if calls else {}).encode()
        self.send_response(200 if calls else 400)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def weather(city: str) -> str:
    """Tells the weather."""
    return RESULT


FUNCTION = {"name": "weather", "description": ABOUT, "parameters": SCHEMA}


def openai_chat(url, task):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="x")
    create = partial(client.chat.completions.create, model="m")
    if task == "embedding":
        return client.embeddings.create(model="m", input=ASK)
    if task != "tool":
        return create(messages=CHAT, **{"stream": True} if task == "stream" else {})
    tools = [{"type": "function", "function": FUNCTION}]
    said = create(messages=CHAT, tools=tools).choices[0].message
    result = {"role": "tool", "tool_call_id": said.tool_calls[0].id, "content": RESULT}
    return create(messages=[*CHAT, said, result], tools=tools)


def openai_responses(url, task):
    import openai

    client = openai.OpenAI(base_url=f"{url}/v1", api_key="x")
    create = partial(client.responses.create, model="m", instructions=SYSTEM)
    if task != "tool":
        return create(input=ASK, **{"stream": True} if task == "stream" else {})
    tools = [{"type": "function", **FUNCTION}]
    [said] = create(input=ASK, tools=tools).output
    result = {"type": "function_call_output", "call_id": said.call_id, "output": RESULT}
    return create(input=[USER, said, result], tools=tools)


def anthropic_messages(url, task):
    import anthropic

    client = anthropic.Anthropic(base_url=url, api_key="x")
    create = partial(client.messages.create, model="m", system=SYSTEM, max_tokens=100)
    if task != "tool":
        return create(messages=[USER], **{"stream": True} if task == "stream" else {})
    tools = [{"name": "weather", "description": ABOUT, "input_schema": SCHEMA}]
    said = create(messages=[USER], tools=tools).content
    result = [{"type": "tool_result", "tool_use_id": said[0].id, "content": RESULT}]
    turns = [{"role": "assistant", "content": said}, {"role": "user", "content": result}]
    return create(messages=[USER, *turns], tools=tools)


def ollama_chat(url, task):
    import ollama

    client = ollama.Client(url)
    if task == "embedding":
        return client.embed("m", ASK)
    if task != "tool":
        return list(client.chat("m", CHAT, stream=task == "stream"))
    said = client.chat("m", CHAT, tools=[weather]).message
    result = {"role": "tool", "tool_name": "weather", "content": RESULT}
    return client.chat("m", [*CHAT, said, result], tools=[weather])


def langchain(api, url, task):
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    given = {"model": "m", "api_key": "x", "base_url": f"{url}/v1"}
    if task == "embedding":  # Otherwise it sends the numbers of OpenAI's own tokens.
        return OpenAIEmbeddings(**given, check_embedding_ctx_length=False).embed_query(ASK)
    if api == "messages":
        model = ChatAnthropic(**given | {"base_url": url}, max_tokens=100)
    else:
        model = ChatOpenAI(**given, use_responses_api=api == "responses")
    if task != "tool":
        return list(model.stream(CHAT)) if task == "stream" else model.invoke(CHAT)
    model = model.bind_tools([tool(weather)])
    said = model.invoke(CHAT)
    return model.invoke([*CHAT, said, tool(weather).invoke(said.tool_calls[0])])


def pydantic_ai(api, url, task):
    from pydantic_ai import Agent, Embedder
    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="x")
    if task == "embedding":
        return Embedder(OpenAIEmbeddingModel("m", provider=provider)).embed_query_sync(ASK)
    if api == "messages":
        provider = AnthropicProvider(base_url=url, api_key="x")
        model = AnthropicModel("m", provider=provider, settings={"max_tokens": 100})
    else:
        model = (OpenAIChatModel if api == "chat" else OpenAIResponsesModel)("m", provider=provider)
    agent = Agent(model, instructions=SYSTEM, tools=[weather] * (task == "tool"))
    return (agent.run_stream_sync if task == "stream" else agent.run_sync)(ASK)


def openai_agents(api, url, task):
    import asyncio

    import agents
    import openai

    async def stream():
        return [event async for event in agents.Runner.run_streamed(agent, ASK).stream_events()]

    agents.set_tracing_disabled(True)
    kind = agents.OpenAIChatCompletionsModel if api == "chat" else agents.OpenAIResponsesModel
    model = kind("m", openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="x"))
    tools = [agents.function_tool(weather)] * (task == "tool")
    agent = agents.Agent("helper", instructions=SYSTEM, model=model, tools=tools)
    return asyncio.run(stream() if task == "stream" else agents.Runner.run(agent, ASK))


def main():
    server = HTTPServer(("127.0.0.1", 0), Recorder)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url, apis = f"http://127.0.0.1:{server.server_port}", ("chat", "responses", "messages")
    runs = [("openai", openai_chat, True), ("openai", openai_responses, False)]
    runs += [("anthropic", anthropic_messages, False), ("ollama", ollama_chat, True)]
    runs += [("langchain", partial(langchain, api), api == "chat") for api in apis]
    runs += [("pydantic-ai", partial(pydantic_ai, api), api == "chat") for api in apis]
    runs += [("openai-agents", partial(openai_agents, api), False) for api in apis[:2]]
    for sdk, run, embeds in runs:
        for task in ["chat", "stream", "tool"] + ["embedding"] * embeds:
            try:
                run(f"{url}/{sdk}/{task}", task)
            except Exception as error:
                print(sdk, task, repr(error)[:150], file=sys.stderr)
    node = subprocess.run(["node", sys.argv[1], url], stdout=subprocess.PIPE, check=True)
    packages = "openai anthropic ollama langchain-openai langchain-anthropic pydantic-ai-slim"
    versions = {name: version(name) for name in [*packages.split(), "openai-agents"]}
    versions = {"pypi": versions, "npm": json.loads(node.stdout)}
    print(json.dumps({"versions": versions, "requests": dict(sorted(seen.items()))}, indent=1))


if __name__ == "__main__":
    main()
