"""Request minimising: routes, JSON bodies, multipart forms and images."""

import json
from base64 import b64decode, b64encode
from contextlib import suppress
from unittest.mock import patch

from core.minimal.test_requests import RICH
from fuzz.harness import Target, join, no_error, split
from support.images import HEADS
from underseal_core import minimal
from underseal_core.errors import Refusal
from underseal_core.minimal import multipart
from underseal_core.minimal.table import content, options, routes
from underseal_core.protocol.gateway_config import TokenConfig
from underseal_core.protocol.manifest import Model
from underseal_gateway.request.fitting import for_server, images

target = Target(routes, content, options)

MODEL = Model("m", "0" * 64, "vllm", extra_fields=("extra",))


def minimise(path, fields, body):
    try:
        call = minimal.parse("POST", path, fields, body)
        once = call.minimal(MODEL)
        json.loads(minimal.error_body(path, Refusal(400, "code", call.model)))
    except Refusal as refusal:
        json.loads(minimal.error_body(path, refusal))
        raise
    # The gateway reads what the client wrote, and must find nothing to refuse or to change.
    with no_error():
        again = minimal.parse("POST", path, *once)
        assert again.minimal(MODEL) == once
    for_server(again, MODEL, TokenConfig(None, 4096, 100))


def documents():
    common = {"model": "m", "user": "u", "extra": [1.5]}
    for path, body in RICH.items():
        yield join(path.encode(), json.dumps(common | body).encode())
    schema = {"$ref": "#/d/0", "d": [{"$ref": "#/e"}], "e": {"pattern": "(a)"}}
    yield join(b"/api/chat", json.dumps({"model": "m", "format": schema}).encode())
    limited = {"model": "m", "prompt": ["a", "b"], "n": 2, "max_tokens": 9, "stream": True}
    yield join(b"/v1/completions?beta=true", json.dumps(limited).encode())


@target.parser(documents)
def document(data):
    path, body = split(data, 2)
    minimise(path.decode("latin-1"), [], body)


def forms():
    fields = {"model": "m", "file": multipart.File(memoryview(b"RIFF"), "wav"), "temperature": 0.5}
    more = {"stream": True, "seed": 7, "include[]": ["logprobs"], "extra": "e", "user": "u"}
    for parts in (fields, fields | more):
        content_type, body = multipart.write(parts)
        boundary = content_type.partition("=")[2].encode()
        yield join(content_type.encode(), body).replace(boundary, b"b")


@target.parser(forms)
def form(data):
    content_type, body = split(data, 2)
    minimise("/v1/audio/transcriptions", [("content-type", content_type.decode("latin-1"))], body)


@target.parser(lambda: [*map(b64decode, HEADS.values())])
def image(data):
    """As a file, and as what stands for one."""
    with suppress(Refusal):
        images.require_small([data.decode("latin-1")])
    with patch.object(images, "MAX_INFLATED", 1 << 14):  # So that short inputs are inflated.
        images.require_small([b64encode(data).decode()])
