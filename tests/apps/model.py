"""A scripted model that can answer only if an app runs its tool twice and sends back each result.

note.txt names a second file, which holds a word. The script is told neither.
"""

import json
import re

from aiohttp import ClientSession, web

from apps.answers import SHAPES, Turn
from underseal_sandbox.parties.model import StandIn, _frame

_FIRST = "note.txt"
_NEXT, _WORD = re.compile(r"Now read (\w+\.txt)"), re.compile(r"The word is (\w+)")


def _objects(value):
    if isinstance(value, dict):
        yield value
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, dict | list):
            yield from _objects(each)


def _results(history):
    """Returns the results of tools, each of which must answer a call that the history holds."""
    calls, results = set(), []
    for each in _objects(history):
        if each.get("role") == "tool" or each.get("type") in (
            "tool_result",
            "function_call_output",
        ):
            answers = each.get("tool_call_id") or each.get("tool_use_id") or each.get("call_id")
            # Ollama's API needs no ids.
            if not calls or (answers and answers not in calls):
                raise web.HTTPBadRequest(text="a tool's result answers no call")
            results.append(each)
        elif "function" in each or each.get("type") in ("tool_use", "function_call"):
            calls.add(each.get("call_id") or each.get("id"))
    return results


def _call(asked, path):
    """Returns the name and arguments of a call that reads a file, with whichever tool can."""
    for tool in _objects(asked):
        name, schema = tool.get("name"), tool.get("parameters") or tool.get("input_schema")
        if not (isinstance(name, str) and schema):
            continue
        if name.lower() in ("read", "read_file", "readfile"):
            return name, {next(key for key in schema["properties"] if "path" in key.lower()): path}
        if name == "exec_command":
            return name, {"cmd": f"cat {path}"}
        if name.rpartition("__")[2] == "exec":  # Codex's custom tool, which runs JavaScript.
            return name, {"input": f"text(await tools.exec_command({{cmd: 'cat {path}'}}))"}
    return None


def _next_turn(asked):
    history = asked.get("messages") or asked["input"]
    history = [] if isinstance(history, str) else history
    # aider offers no tools. It sends any file that the model names.
    has_tool = _call(asked, _FIRST)
    seen = json.dumps(_results(history) if has_tool else history)
    if word := _WORD.search(seen):
        return Turn(asked["model"], f"Found {word[1]}.")
    name = found[1] if (found := _NEXT.search(seen)) else _FIRST
    if not has_tool:
        return Turn(asked["model"], f"Please show me {name}")
    return Turn(asked["model"], "", *_call(asked, name))


async def scripted(request):
    if request.path not in SHAPES:
        return await StandIn().handle(request)
    asked = json.loads(await request.content.read())
    turn, (whole, events) = _next_turn(asked), SHAPES[request.path]
    lines = request.path.startswith("/api/")
    if not asked.get("stream", lines):
        return web.json_response(whole(turn))
    response = web.StreamResponse()
    response.content_type = "application/x-ndjson" if lines else "text/event-stream"
    await response.prepare(request)
    for event in events(turn, asked):
        await response.write(_frame(event, lines).encode())
    await response.write_eof()
    return response


async def dictated(origin, request):
    """Has the real llama.cpp read each request and write each answer, in the script's words.

    Its small model could not choose a call, but it can copy one: see dictation.jinja.
    """
    asked = json.loads(await request.content.read())
    if request.path in SHAPES:
        turn = _next_turn(asked)
        call = json.dumps({"name": turn.tool, "arguments": turn.arguments})
        asked["chat_template_kwargs"] = {"say": turn.text or f"<tool_call>\n{call}\n</tool_call>"}
        asked["cache_prompt"] = True  # The apps share a few prompts, which are slow to read.
    async with ClientSession() as http, http.post(origin + request.path, json=asked) as answer:
        headers = {"content-type": answer.headers["content-type"]}
        return web.Response(body=await answer.read(), status=answer.status, headers=headers)
