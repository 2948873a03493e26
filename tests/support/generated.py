"""Seeded requests of the kinds that apps send: valid ones, odd ones and ones with typing errors."""

import json
import struct
import zlib
from base64 import b64encode

PATTERNS = [
    r"^(?:yes|no)$",
    r"^\+?[0-9]{7}$",
    r"^\d{4}-\d{2}-\d{2}$",
    r"^[a-z0-9._%+-]+@[a-z0-9.-]+\.[a-z]{2,}$",
    r"^((25[0-5]|2[0-4]\d|[01]?\d\d?)\.){3}(25[0-5]|2[0-4]\d|[01]?\d\d?)$",
    r"^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$",
    r"^(read|write|remove)(,(read|write|remove))*$",
    r"^[a-z0-9]+(?:-[a-z0-9]+)*$",
    r"^#?([a-fA-F0-9]{6}|[a-fA-F0-9]{3})$",
    r"^(?<year>\d{4})/\w+?\.md$",
    r'^"[^"\n]*"\\$',
    r"^https?://",
    r"\.(png|jpe?g)$",
    r"^[à-ü日本😀]{1,3}$|^$",
    r"\S",
]
GRAMMARS = [
    'root ::= "yes" | "no"',
    'root ::= item+\nitem ::= "- " [^\\r\\n]+ "\\n"  # A list.',
    'root ::= expr "=" [0-9]+\nexpr ::= term ([-+*/] term)*\nterm ::= [a-z]+ | "(" expr ")"',
    r"""root ::= object
value ::= object | array | string | number | ("true" | "false" | "null") ws
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" (["\\bfnrt] | "u" [0-9a-f]{4}))* "\"" ws
number ::= "-"? ([0-9] | [1-9] [0-9]{0,15}) ("." [0-9]+)? ws
ws ::= | " " | "\n" [ \t]{0,20}""",
]
NAMES = ["a", "b", "path", "-n", "type", "root", "string", "a b", "a-b", "é", 'q"', "x]", "\\", "*"]
NUMBERS = [0, 1, 2, 3, 7, 20, 100, 1024, 1500, 5000, -1, -7, 0.5, 1e-9, 2**31, 2**53 - 1, -(2**53)]
ANY = [None, True, False, "", "a", "\0", "é😀", [], [1], {}, {"$ref": "#"}, 1e30, *NUMBERS]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
FORMATS = ["date", "date-time", "uuid", "uri", "email", "int32", "binary"]
_SIGNS = [*"^$()[]{}|?*+\\.-,:=\"' aZ09é", "(?:", "(?!", "{2}", "{0}", "{,3}", "\\d", "\\b", "[^"]
_KEYWORDS = """type enum const required items prefixItems additionalProperties anyOf allOf oneOf not
    $ref format pattern default minimum maximum exclusiveMinimum exclusiveMaximum multipleOf
    minLength maxLength minItems maxItems uniqueItems propertyNames minProperties nullable"""


def mistyped(random, text):
    for _ in range(random.choice([0, 1, 1, 2])):
        at = random.randrange(len(text) + 1)
        text = text[:at] + random.choice(["", *_SIGNS]) + text[at + random.randrange(2) :]
    return text


def _expression(random, atoms, space, depth=0):
    def piece():
        nested = depth < 3 and random.random() < 0.25
        atom = f"({_expression(random, atoms, space, depth + 1)})" if nested else None
        counts = [*"?*+", "{2}", "{0,3}", "{1,}", "{1,300}", *[""] * 9]
        return (atom or random.choice(atoms)) + random.choice(counts)

    lengths = (random.choice([0, 1, 1, 1, 2, 2, 2, 3]) for _ in range(random.choice([1, 1, 2, 3])))
    return "|".join(space.join(piece() for _ in range(length)) for length in lengths)


def pattern(random):
    if random.random() < 0.5:
        return mistyped(random, random.choice(PATTERNS))
    atoms = [
        *'ab -."é',
        "\\d",
        "\\w",
        "\\s",
        "\\W",
        "\\.",
        "\\\\",
        "\\n",
        "[a-c]",
        "[^a]",
        "[\\]^]",
    ]
    return random.choice(["^{}$", "^{}$", "^({})$", "{}"]).format(_expression(random, atoms, ""))


def grammar(random):
    if random.random() < 0.5:
        return mistyped(random, random.choice(GRAMMARS))
    atoms = ['"a"', '" "', '"ab"', '"é"', '"("', "[a-z]", "[0-9]", "[^a]", ".", "x", "root"]
    return "\n".join(f"{name} ::= {_expression(random, atoms, ' ', 2)}" for name in ("root", "x"))


def _part(random, depth):
    def some(most=3):
        return [_part(random, depth + 1) for _ in range(random.randint(1, most))]

    def maybe(keywords, values):
        return {key: random.choice(values) for key in keywords.split() if random.random() < 0.3}

    kind = random.choice([*TYPES, "string", "enum", "ref", "choice"][2 * (depth > 2) :])
    part = {"type": kind}
    if kind == "object" or (not depth and random.random() < 0.5):
        properties = {random.choice(NAMES): each for each in some()}
        part = {"type": "object", "properties": properties}
        part["required"] = random.sample(list(properties), random.randint(0, len(properties)))
        part |= maybe("additionalProperties", [True, False, *some(1)] if depth < 3 else [False])
    elif kind == "array":
        part |= random.choice([{"items": some(1)[0]}, {"prefixItems": some()}])
        part |= maybe("minItems maxItems", NUMBERS[:10])
    elif kind == "string":
        part |= maybe("minLength maxLength", NUMBERS[:10]) | maybe("format", FORMATS)
        part |= {"pattern": pattern(random)} if random.random() < 0.6 else {}
    elif kind in ("integer", "number"):
        part |= maybe("minimum maximum exclusiveMinimum multipleOf", NUMBERS)
    elif kind == "enum":
        part = random.choice([{"enum": random.sample(ANY, 2)}, {"const": random.choice(ANY)}])
    elif kind == "ref":
        part = {
            "$ref": random.choice(["#/$defs/A", "#/$defs/A", "#/$defs/B", "#", "#/properties/a"])
        }
    elif kind == "choice":
        choices = {random.choice(["anyOf", "oneOf", "allOf"]): some()} if depth < 4 else {}
        part = choices or {"type": random.sample(TYPES, 2)}
    if random.random() < 0.06:
        part[random.choice(_KEYWORDS.split())] = random.choice([*ANY, TYPES, *TYPES])
    return part


def schema(random):
    made = _part(random, 0)
    if "$defs" in json.dumps(made):
        made["$defs"] = {name: _part(random, 1) for name in "AB"}
    return made


def _options(random, names):
    def value(name):
        lists = {
            "stop": [["\n"], [""], "é", ["a"] * 70],
            "samplers": [["top_k"], [], ["dry", "xtc", "adaptive_p"], ["infill"]],
            "logit_bias": [{"2": -100}, {"999999": 5}, [[2, False]], {"-1": 1}],
            "dry_sequence_breakers": [[], [""], ["\n", "é"]],
            "bad_words": [["a"], [""], [" "]],
            "repetition_detection": [{"max_pattern_size": n, "min_count": 2} for n in (0, 2, 1024)],
            "thinking": [{"type": "enabled", "budget_tokens": n} for n in (0, 1, 2**31 - 1)],
            "reasoning_format": ["none", "deepseek", "x"],
            "truncation_side": ["left", "x"],
            "suffix": ["", "a"],
        }
        if names[name] is bool:
            return random.random() < 0.8
        ids = [[0], [-1], [49152], [2**31 - 1], []] if name.endswith("_ids") else None
        edges = [0, 1, 1, 2, 10, 100, 0.01, 0.5, 0.99, 1e-9, 1e-40, 1 << 20]
        return random.choice(ids or lists.get(name) or [*NUMBERS, *edges * 4, "1"])

    count = min(random.choice([0, 0, 1, 2, 4]), len(names))
    return {name: value(name) for name in random.sample(sorted(names), count)}


def _tools(random, path):
    names = ["f", "g", "get-it", "mcp__a.b", "root", "f", "g", "h", mistyped(random, "f")]
    made = [(random.choice(names), schema(random)) for _ in range(random.randint(1, 2))]
    if path == "/v1/messages":
        tools = [{"name": name, "input_schema": each} for name, each in made]
        return {"tools": tools, "tool_choice": {"type": random.choice(["any", "auto"])}}
    tools = [{"name": name, "parameters": each, "strict": True} for name, each in made]
    nested = path != "/v1/responses"
    tools = [{"type": "function", **({"function": each} if nested else each)} for each in tools]
    choice = {} if path == "/api/chat" else {"tool_choice": random.choice(["required", "auto"])}
    return {"tools": tools, **choice}


def _format(random, server, path):
    named = {"name": "s", "schema": schema(random)}
    if path.startswith("/api/"):
        return {"format": random.choice([named["schema"]] * 9 + ["json", "xml"])}
    if path == "/v1/responses":
        return {"text": {"format": {"type": "json_schema", **named}}}
    if path == "/v1/messages":
        return {"output_config": {"format": {"type": "json_schema", "schema": named["schema"]}}}
    own = {
        "llama.cpp": [{"grammar": grammar(random)}, {"json_schema": named["schema"]}],
        "vllm": [
            {"structured_outputs": {"grammar": grammar(random)}},
            {"structured_outputs": {"regex": pattern(random)}},
            {"structured_outputs": {"choice": random.sample(["", *NAMES], 2)}},
        ],
    }.get(server, [])
    usual = {"response_format": {"type": "json_schema", "json_schema": named}}
    return random.choice([usual, usual, *own])


def png(width, height):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    head = chunk(b"IHDR", struct.pack(">IIB4x", width, height, 1))
    rows = zlib.compress(bytes((1 + (width + 7) // 8) * height))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def _turns(random, path, text):
    """Mostly one question. Else a history with a call, an image or an empty part, in any order."""
    question = {"role": "user", "content": text}
    if random.random() < 0.75:
        return [question]
    arguments = random.choice(["{}", '{"a": [1]}', "", "{", "[]", "null"])
    image = random.choice(["", "A", *(b64encode(png(2, 2)[:end]).decode() for end in (24, 45, 99))])
    url = f"data:image/png;base64,{image}"
    if path == "/v1/responses":
        own = [
            {"type": "function_call", "call_id": "c", "name": "f", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c", "output": text},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text}]},
            {"role": "user", "content": [{"type": "input_image", "image_url": url}]},
        ]
    elif path == "/v1/messages":
        parts = [
            {"type": "tool_use", "id": "c", "name": "f", "input": random.choice(ANY)},
            {"type": "thinking", "thinking": text},
            {"type": "tool_result", "tool_use_id": "c", "content": text},
            {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/png", "data": image},
            },
        ]
        roles = "assistant", "assistant", "user", "user"
        own = [{"role": role, "content": [part]} for role, part in zip(roles, parts, strict=True)]
    else:
        function = {"name": "f", "arguments": {} if path == "/api/chat" else arguments}
        shown = {"content": [{"type": "image_url", "image_url": {"url": url}}]}
        own = [
            {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": text},
            {"role": "user", **({"images": [image]} if path == "/api/chat" else shown)},
        ]
    plain = [{"role": role, "content": text} for role in ("system", "assistant")]
    return random.choices(
        [question, *plain, {"role": "user", "content": []}, *own], k=random.randrange(4)
    )


def request(random, server, options, output):
    """Returns a path and a body that asks for `output` tokens, with some of `options[path]`."""
    paths = [*["/v1/chat/completions"] * 4, "/v1/completions", "/v1/responses", "/v1/messages"]
    path = random.choice(paths + ["/api/chat", "/api/generate"] * (server == "ollama"))
    text = random.choice(["Hello", "Hello", "Hello", "", "\0é😀", "<|im_end|>", "a " * 300])
    if path == "/v1/completions":
        body = {"prompt": random.choice([text] * 9 + [[text] * 2, [1, 2], [-1], [10**6], [], [[]]])}
    elif path == "/api/generate":
        body = {"prompt": text, "context": random.choice([[]] * 18 + [[-1], [10**6]])}
    else:
        body = {"input" if path == "/v1/responses" else "messages": _turns(random, path, text)}
    if (chance := random.random()) < 0.5:
        body |= _format(random, server, path)
    if 0.45 < chance < 0.85 and "prompt" not in body:
        body |= _tools(random, path)
    chosen = _options(random, options[path])
    body["stream"] = random.random() < 0.3
    if path.startswith("/api/"):
        return path, body | {"options": chosen | {"num_predict": output}}
    return path, body | chosen | {"max_output_tokens" if "input" in body else "max_tokens": output}
