"""Makes requests.json: requests as apps send them, and what a client must make of each."""

import json
import random
import struct
from base64 import b64encode

import msgspec

from underseal._session.memory import Memory
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal.table import rules, spellings
from underseal_core.minimal.table.routes import ROUTES
from underseal_core.protocol.manifest import Model

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
AUDIO, FORM = "/v1/audio/transcriptions", "multipart/form-data; boundary=b"
SERVERS = ("llama.cpp", "ollama", "vllm")
DIGEST = "0" * 64

# Each is JSON text, so that its spelling is the test's.
TEXTS = [
    *map(
        json.dumps, ["", "a", "auto", "text", "user", "system", "tool", "required", "constructor"]
    ),
    *map(json.dumps, ["f:0", "id1", "id2", "a.PDF", "\ud83d", "\\\ude00😀", "\0\x1f\n\u2028"]),
    *('"é😀"', r'"\u00e9\/\u007f"'),
]
NUMBERS = [
    *("0", "-0", "1", "1.0", "-0.0", "2", "-1", "0.5", "1e-5", "1E-7", "0.000015", "1e2", "1e15"),
    *(
        "1e16",
        "1.5e21",
        "9007199254740993",
        "9007199254740992.0",
        "0.1234567890123456789",
        "9" * 30,
    ),
]
OWN = [
    "{}",
    "[]",
    '{"b": 1.0, "2": [1e999, -0, null], "1": {"user": "u"}, "__proto__": 1, "b": 1.50}',
    r'"{ \"a\" : [1.0, \"b \\\" \\ud83d\"] }"',
    '"{ no json"',
    f'"[ {"9" * 401}]"',
]
MEDIA = ['"data:image/png;name=alice;base64,AAAA"'] * 6 + ['"AAAA"', '"https://a.invalid/a"']
ANY = [*TEXTS[:4], *NUMBERS[:4], *OWN, "null", "true", "false", "[1]", "1e999"]


def members(pairs):
    return "{" + ",".join(f"{json.dumps(name)}:{value}" for name, value in pairs) + "}"


def drawn_members(table, draw, most):
    names = draw.sample(sorted(table), min(len(table), draw.randint(1, most)))
    pairs = [(name, drawn(table[name], draw)) for name in names]
    if draw.random() < 0.15:
        pairs.append((draw.choice(["new", "Type", "toString", "é (!)"]), draw.choice(ANY)))
    return pairs


def drawn(rule, draw):
    """Returns JSON text that mostly fits a rule."""
    if draw.random() < 0.02:
        return draw.choice(ANY)
    match rule:
        case rules.Text() | rules.FileName():
            return draw.choice(TEXTS)
        case rules.Flag():
            return draw.choice(["true", "false"])
        case rules.Number():
            return draw.choice(NUMBERS)
        case rules.Integer():
            return draw.choice(["1", "1.0", "2", "1e2", "9007199254740993", draw.choice(NUMBERS)])
        case rules.Tokens() | rules.Prompts():
            return draw.choice(["[1, -0]", "[]", "[7]", '["a"]', "[[1], [2]]", '"a"'])
        case rules.Media():
            return draw.choice(MEDIA)
        case rules.Refuse():
            return draw.choice(['""', "[]", "null", "0", "false", "true"])
        case rules.Each():
            items = (drawn(rule.item, draw) for _ in range(draw.choice([0, 1, 1, 2, 3])))
            return f"[{', '.join(items)}]"
        case rules.TextOr():
            return drawn(rule.string if draw.random() < 0.3 else rule.longer, draw)
        case rules.Shape():
            return members(drawn_members(rule.rules, draw, 4))
        case rules.ByType():
            kind = draw.choice([*rule.kinds] * 3 + [*rule.dropped[:1], "web_search"])
            own = drawn_members({**rule.common, **rule.kinds.get(kind, {})}, draw, 4)
            return members([*own, ("type", json.dumps(kind.replace("*", "20250101")))])
        case spellings.Usual() if draw.random() < 0.3:
            return json.dumps(draw.choice(rule.assumed))
    return drawn(rule.inner, draw) if hasattr(rule, "inner") else draw.choice(OWN)


def seeded(count, seed=1):
    draw = random.Random(seed)
    paths = [path for path, route in ROUTES.items() if not route.form]
    for _ in range(count):
        path = draw.choice(paths + [CHAT, RESPONSES, MESSAGES] * 6)
        table = ROUTES[path].shape.rules
        nested = {name: table[name] for name in ("messages", "input", "tools") if name in table}
        pairs = drawn_members(table, draw, 4) + drawn_members(nested, draw, 3)
        extra = [name for name, _ in pairs if name.isascii() and draw.random() < 0.5]
        body = members([*pairs, ("model", '"m"')])
        yield {"target": path, "body": body, "server": draw.choice(SERVERS), "extra_fields": extra}


def form(*parts, end="--b--\r\n"):
    head = "--b\r\nContent-Disposition: form-data; name="
    body = "".join(f"{head}{name}\r\n\r\n{value}\r\n" for name, value in [("model", "m"), *parts])
    return {"target": AUDIO, "fields": [["Content-Type", FORM]], "body": body + end}


def chosen():
    def ask(target, **body):
        return {"target": target, "body": json.dumps({"model": "m", **body}, ensure_ascii=False)}

    def text(body):
        return {"target": "/api/chat", "body": body}

    hosted, own = {"type": "web_search", "name": "w"}, {"type": "function", "name": "f"}
    call = {"id": "x", "function": {"name": "f", "arguments": "[ " * 65 + "]" * 65}}
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "u", "name": "n"}]
    return [
        *(ask(target) for target in ("/responses/?a=b", "/v1/v1/messages", "/v1/api/chat")),
        *(
            ask(target)
            for target in ("/openai/deployments/d/embeddings", "/reranking", "/api/pull")
        ),
        ask(CHAT) | {"method": "GET"},
        ask(CHAT) | {"fields": [["Content-Encoding", "gzip"]]},
        ask(CHAT, model="M:latest", store=True, n_predict=5, n_cmpl=2) | {"server": "llama.cpp"},
        ask(CHAT, store=False, messages=[*turns, {"content": "", "tool_calls": [call]}]),
        ask(CHAT, messages=turns, newer=1.0, USER=1, N_Cmpl=2)
        | {"extra_fields": ["messages.name", "newer", "USER", "N_Cmpl"]},
        ask(CHAT, **{f"{number}é\r\n😀" + "x" * 70: 1 for number in range(14)}),
        ask(CHAT, chat_template_kwargs={"a'\x1b": 1}),
        ask(RESPONSES, input=turns),
        ask(RESPONSES, input=turns, instructions="i"),
        ask(RESPONSES, tools=[{"type": "shell", "environment": {"type": "local"}}]),
        ask(RESPONSES, tools=[{"type": "tool_search", "execution": "client"}]),
        *(
            ask(RESPONSES, tools=tools, tool_choice=choice)
            for tools in ([hosted], [hosted, own])
            for choice in ("required", "none", hosted, own)
        ),
        *(
            ask(MESSAGES, tools=[hosted, {"name": "f"}], tool_choice={"type": "tool", "name": name})
            for name in "wf"
        ),
        ask(MESSAGES, thread="t"),
        ask("/v1/embeddings", input=["a"], embed_dtype="float16"),
        ask("/api/show", model="", name="m"),
        ask("/api/chat", options={"num_ctx": 1, "top_k": 1}) | {"server": "ollama"},
        text('\ufeff{"model":"other", "mod\\u0065l":"m"}\r\n'),
        *(text(body) for body in ("", "[]", "{}", '{"model":"m",}', '{"model":"m"} 1', "[" * 99)),
        *(text(f'{{"model":"m","format":{v}}}') for v in ("01", "1.", "NaN", '"\t"', '"\\x"')),
        *(text('{"model":"m","format":%s}' % ("[" * n + "]" * n)) for n in (63, 64)),
        *(text('{"model":"m","format":%s}' % ("9" * n)) for n in (400, 401)),
        form(('"file"; filename="Alice.WAV"', "RIFF\r\n--"), ("temperature", "1.0"), ("user", "u")),
        form(
            ('file; filename="a"\r\nContent-Type: audio/x-flac', "é"), ("Stream", "1"), ("n", "2")
        ),
        form(("file", ""), ("timestamp_granularities", "word"), ("timestamp_granularities[]", "b")),
        form(("stream", "True"), ("use_beam_search", "false"), ("prompt", "\ufeff1")),
        form(("seed", "one")),
        form(("file", "a"), ("file", "b")),
        form(('""', "a")),
        form(("prompt\r\nContent-Transfer-Encoding: base64", "AAAA")),
        form(end=""),
        form() | {"fields": []},
    ]


def outcome(target, answer):
    try:
        return answer()
    except Refusal as refusal:
        return {"status": refusal.status, "body": minimal.error_body(target, refusal).decode()}


def sent(call, model):
    ((_, content_type),), body = call.minimal(model)
    return {
        **{name: getattr(call, name) for name in ("path", "stream", "wants_floats", "dropped")},
        "content_type": content_type,
        "body": body.decode(),
    }


def request_case(case):
    case = {"method": "POST", "fields": [], "server": "vllm", "extra_fields": []} | case
    model = Model("m", DIGEST, case["server"], extra_fields=tuple(case["extra_fields"]))
    asked = case["method"], case["target"], case["fields"], case["body"].encode()
    return case | {"expected": outcome(case["target"], lambda: sent(minimal.parse(*asked), model))}


def listings():
    stated = {"context_length": 8192, "max_output_tokens": 99, "abilities": ("reasoning", "new")}
    models = [Model("org/a:latest", DIGEST, "vllm", **stated), *[Model("m", DIGEST, "ollama")] * 2]
    images = [f"ollama/ollama:{tag}@sha256:00" for tag in ("0.100.0", "0.30.1-rocm", "0.9.0")]

    def case(target, containers=(), name=None):
        def answer():
            if name:
                return {"body": minimal.description(name, models).decode()}
            path = minimal.parse("GET", target, [], b"").path
            return {"body": minimal.listing(path, models, {"m"}, containers).decode()}

        asked = {"target": target, "name": name, "containers": containers}
        return asked | {"expected": outcome(target, answer)}

    targets = "/models/?a /v1/models/ORG%2Fa /v1/models/none /api/tags /api/ps".split()  # noqa: SIM905
    return {
        "models": msgspec.to_builtins(models),
        "served": ["m"],
        "cases": [
            *map(case, targets),
            *(case("/api/version", images[:count]) for count in (0, 2, 3)),
            *(case("/api/show", name=name) for name in ("org/a", "library/m", "none")),
        ],
    }


def floats():
    packed = struct.pack("<8f", 0.1, -0.0, 1, 1e-5, 2e-5, 1e-7, 3e38, float("nan"))
    items = [{"embedding": b64encode(packed).decode(), "encoding_format": "base64", "index": 0}]
    answer = msgspec.json.encode({"data": [*items, {"embedding": [1.0]}], "model": "m"})
    return {"answer": answer.decode(), "expected": minimal.as_floats(answer).decode()}


def conversation():
    """Each turn's ids end in `_` and its number."""
    said = {"type": "message", "id": "msg", "role": "assistant", "content": 'é "id":"msg"'}
    call = {"type": "function_call", "id": "fc", "call_id": "fc", "name": "f", "arguments": "{}"}
    whole = {"id": "resp", "output": [said, call], "tools": [{"id": "own"}]}
    events = [
        {"type": "response.created", "response": {"id": "resp", "output": []}},
        {"type": "response.output_item.added", "item": {"id": "msg"}},
        {"type": "response.output_text.delta", "item_id": "msg", "delta": "é"},
        {"type": "response.output_item.done", "item": said},
        {"type": "response.completed", "response": whole},
    ]
    result = {"type": "function_call_output", "call_id": "fc", "output": "r"}
    asked = [
        {"input": "a", "instructions": "i", "stream": True},
        {"input": [result], "previous_response_id": "resp_0"},
        {"input": [{"type": "item_reference", "id": "msg_0"}, {"id": "fc_1"}], "store": False},
        {"input": "b", "previous_response_id": "resp_1"},
        {"previous_response_id": "resp_2"},
        {"previous_response_id": "msg_0"},
        {"input": [{"role": "user", "content": "c"}, {"id": "msg"}]},
    ]
    memory = Memory()

    def turn(number, body):
        call, recorder = memory.recall(minimal.parse("POST", RESPONSES, [], body.encode()))
        answer = (
            [f"data: {json.dumps(e)}\n\n" for e in events] if call.stream else [json.dumps(whole)]
        )
        given = answer
        if recorder:
            recorder.ending = f"_{number}"
            given = [recorder.feed(piece.encode()).decode() for piece in answer]
        body = sent(call, Model("m", DIGEST, "vllm"))["body"]
        return {"body": body, "answer": answer, "given": given}

    bodies = [json.dumps({"model": "m", **body}) for body in asked]
    return [
        {"body": body, "expected": outcome(RESPONSES, lambda n=number, b=body: turn(n, b))}
        for number, body in enumerate(bodies)
    ]


def vector():
    return {
        "requests": [request_case(case) for case in (*chosen(), *seeded(300))],
        "listings": listings(),
        "floats": floats(),
        "conversation": conversation(),
    }
