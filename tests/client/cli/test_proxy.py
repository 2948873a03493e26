import asyncio
import json
import re
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anthropic
import httpx
import openai
import pytest

import underseal
from support.proxy import cut_streams, proxy_to, until
from support.service import meddling
from underseal._cli.main import app
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING, NAME

CHAT = "/v1/chat/completions"
ASKED = {"model": NAME, "messages": [{"role": "user", "content": "hello"}]}
REPLY = GREETING + "hello"


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox(relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture
def model(sandbox):
    model = sandbox.parties["model"]
    model.received.clear()
    model.delay = 0
    return model


@pytest.fixture
async def origin(sandbox, model):
    async with proxy_to(sandbox) as origin:
        yield origin


@pytest.fixture
async def http(origin):
    async with client_of(origin) as http:
        yield http


def client_of(origin):
    return httpx.AsyncClient(base_url=origin, trust_env=False, verify=False, timeout=60)


def head(body, *lines, version="1.1"):
    start = [f"POST {CHAT} HTTP/{version}", "Host: localhost", f"Content-Length: {len(body)}"]
    return "\r\n".join([*start, *lines, "", ""]).encode()


@asynccontextmanager
async def connected(origin):
    reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(origin).port)
    try:
        yield reader, writer
    finally:
        writer.close()


async def test_a_path_with_dot_segments_streams_to_its_end(origin):
    body = json.dumps(ASKED | {"stream": True}).encode()
    async with connected(origin) as (reader, writer):
        writer.write(head(body, "Connection: close").replace(b"/v1/", b"/v1/./") + body)
        assert (await reader.read()).endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n")


async def test_both_sdks_stream_and_leave_no_trace(origin, model, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    async with openai.AsyncOpenAI(base_url=f"{origin}/v1", api_key="alice") as ai:
        stream = await ai.chat.completions.create(**ASKED, stream=True, user="alice")
        assert "".join([chunk.choices[0].delta.content or "" async for chunk in stream]) == REPLY
        heard = await ai.audio.transcriptions.create(model=NAME, file=("alice.wav", b"RIFF"))
        assert heard.text == GREETING + "4 bytes of audio"
        assert [entry.id async for entry in ai.models.list()] == [NAME]
    async with (
        anthropic.AsyncAnthropic(base_url=origin, api_key="alice") as claude,
        claude.beta.messages.stream(**ASKED, max_tokens=99) as stream,
    ):
        assert await stream.get_final_text() == REPLY
    assert len(model.received) == 3
    assert not re.search("alice|stainless|python", repr(model.received), re.IGNORECASE)


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "rebound.example"},
        {"host": "localhost.rebound.example:80"},
        {"host": "127.0.0.1.rebound.example"},
        {"host": "0.0.0.0"},
        {"host": "rebound.example", "origin": "http://rebound.example"},
        {"origin": "https://page.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
    ids=str,
)
async def test_a_web_page_cannot_use_it(http, model, headers):
    for method, path in [("POST", CHAT), ("OPTIONS", CHAT), ("GET", "/"), ("GET", "/status.json")]:
        refused = await http.request(method, path, headers=headers, json=ASKED)
        assert refused.status_code == 403
        assert refused.json()["error"]["code"] in ("foreign_host", "foreign_origin")
        assert "access-control-allow-origin" not in refused.headers
    assert not model.received


@pytest.mark.parametrize("host", ["127.0.0.1:8787", "localhost:9", "[::1]:8787"])
async def test_its_own_page_can(http, host):
    headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
    answer = await http.post(CHAT, headers=headers, json=ASKED)
    assert answer.json()["choices"][0]["message"]["content"] == REPLY


@pytest.mark.parametrize("listen", ["0.0.0.0:0", "[::]:0", "host.invalid:80", ":80", "8787"])
async def test_with_no_key_it_listens_on_loopback_only(sandbox, listen):
    with pytest.raises(underseal.ConfigError, match=r"needs --key-file|HOST:PORT"):
        async with proxy_to(sandbox, listen):
            pass


async def test_with_a_key_it_serves_any_host_but_only_who_has_the_key(sandbox, model):
    async with proxy_to(sandbox, key="se/cret") as origin, client_of(origin) as http:
        http.headers["host"] = "sidecar:8787"
        assert (await http.get("/healthz")).status_code == 200
        for path in ("/", "/status.json", "/v1/models", "/api/version", "/key/wrong/api/tags"):
            refused = await http.get(path, headers={"authorization": "Bearer se"})
            assert refused.status_code == 401
            assert ("www-authenticate" in refused.headers) == (path in ("/", "/status.json"))
        refused = await http.post("/v1/messages", json=ASKED)
        assert refused.json()["error"]["type"] == "authentication_error"
        assert not model.received
        assert (await http.get("/", auth=("anyone", "se/cret"))).status_code == 200
        assert REPLY in (await http.post(CHAT, json=ASKED, headers={"x-api-key": "se/cret"})).text
        assert REPLY in (await http.post(f"/key/se%2Fcret{CHAT}", json=ASKED)).text
    assert "cret" not in repr(model.received)


async def test_an_allowed_page_can_ask_and_read_every_header(sandbox):
    page = "https://app.example"
    async with proxy_to(sandbox, key="k", origins=[page]) as origin, client_of(origin) as http:
        http.headers.update({"origin": page, "sec-fetch-site": "cross-site"})
        asked = await http.options(CHAT, headers={"access-control-request-headers": "x-api-key,a"})
        refused = await http.post(CHAT, json=ASKED)
        answer = await http.post(f"/key/k{CHAT}", json=ASKED)
        other = await http.post(f"/key/k{CHAT}", json=ASKED, headers={"origin": page + ".test"})
    assert [a.status_code for a in (asked, refused, answer, other)] == [200, 401, 200, 403]
    assert {a.headers["access-control-allow-origin"] for a in (asked, refused, answer)} == {page}
    assert "access-control-allow-origin" not in other.headers
    assert asked.headers["access-control-allow-headers"] == "x-api-key, a"
    ours = {name for name in answer.headers if name.startswith("underseal-")}
    assert set() < ours <= set(answer.headers["access-control-expose-headers"].split(", "))


async def test_an_alias_changes_the_name_before_it_is_sealed(sandbox, model):
    aliases = [f"claude-*={NAME}"]
    async with proxy_to(sandbox, model_aliases=aliases) as origin, client_of(origin) as http:
        side = ASKED | {"model": "claude-haiku-4-5", "max_tokens": 99}
        assert REPLY in (await http.post("/v1/messages", json=side)).text
        form = {"data": {"model": "claude-ear"}, "files": {"file": b"RIFF"}}
        assert (await http.post("/v1/audio/transcriptions", **form)).status_code == 200
        assert (await http.post(CHAT, json=ASKED | {"model": "gpt"})).status_code == 404
    assert "claude" not in repr(model.received)


async def test_a_connection_that_fails_to_be_accepted_does_not_end_it(sandbox, monkeypatch):
    loop, failures = asyncio.get_running_loop(), [ConnectionAbortedError()]

    async def accept(sock, real=loop.sock_accept):
        if failures:
            raise failures.pop()
        return await real(sock)

    monkeypatch.setattr(loop, "sock_accept", accept)
    async with proxy_to(sandbox) as origin, client_of(origin) as http:
        assert (await http.get("/healthz")).text == "ok\n"
    assert not failures


async def test_a_busy_port_is_named(sandbox, origin):
    with pytest.raises(underseal.ConfigError, match="in use"):
        async with proxy_to(sandbox, origin.removeprefix("http://")):
            pass


async def test_a_failed_check_is_one_error_in_the_shape_of_the_api():
    with Sandbox(fault="swapped-key") as dishonest:
        async with proxy_to(dishonest) as origin, client_of(origin) as http:
            paths = (CHAT, "/v1/messages", "/api/chat")
            answers = [await http.post(path, json=ASKED) for path in paths]
            facts = (await http.get("/status.json")).json()
        assert not dishonest.parties["model"].received
    assert {(a.status_code, a.headers["x-should-retry"]) for a in answers} == {(502, "false")}
    chat, messages, ollama = [answer.json() for answer in answers]
    assert chat["error"]["code"] == "verification_failed"
    assert messages["type"] == "error"
    assert ollama["error"].startswith("the key check failed")
    assert (facts["report"]["ok"], facts["releases"]) == (False, [])


async def test_an_unknown_model_is_not_an_outage(http):
    refused = await http.post(CHAT, json=ASKED | {"model": "other"})
    assert (refused.status_code, refused.json()["error"]["code"]) == (404, "model_not_found")
    assert f"use one of: {NAME}" in refused.text
    assert "--model-alias" in refused.text


async def test_what_an_editor_asks_of_ollama_first(http, model):
    assert re.fullmatch(r"\d+\.\d+\.\d+", (await http.get("/api/version")).json()["version"])
    assert not model.received
    name = (await http.get("/api/tags")).json()["models"][0]["model"]
    assert "completion" in (await http.post("/api/show", json={"model": name})).text


async def test_a_refusal_names_the_field(http):
    refused = await http.post(CHAT, json=ASKED | {"seed": "one"})
    assert (refused.status_code, refused.headers["x-should-retry"]) == (400, "false")
    assert "`seed`" in refused.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/api/chat"])
async def test_a_cut_answer_is_cut(http, model, monkeypatch, path):
    cut = cut_streams(model, monkeypatch)
    lines = []

    async def read():
        async with http.stream("POST", path, json=ASKED | {"stream": True}) as answer:
            async for line in answer.aiter_lines():
                lines.append(line)
                cut.set()

    with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
        await read()
    last = [*filter(None, lines)][-1]
    assert "error" in json.loads(last.removeprefix("data:"))


@pytest.mark.parametrize("stream", [True, False])
async def test_a_hang_up_before_the_first_token_stops_the_model(origin, model, stream):
    model.delay = 3600
    body = json.dumps(ASKED | {"stream": stream}).encode()
    async with connected(origin) as (_, writer):
        writer.write(head(body) + body)
        await until(lambda: model.active)
    await until(lambda: not model.active)


async def test_pieces_arrive_while_the_model_writes(http, model):
    model.delay = 0.1
    long = {"model": NAME, "prompt": "word " * 200}
    async with http.stream("POST", "/api/generate", json=long) as answer:
        assert json.loads(await anext(answer.aiter_lines()))["response"] == "I "
        assert model.active
    await until(lambda: not model.active)


async def test_the_last_event_waits_for_the_end_of_the_filler(sandbox, model):
    """An SDK hangs up when it reads that event, and the relay must not see when that was."""
    with meddling(sandbox) as relay:
        async with (
            proxy_to(relay) as origin,
            client_of(origin) as http,
            http.stream("POST", CHAT, json=ASKED | {"stream": True}) as stream,
        ):
            wholes = [relay.whole async for piece in stream.aiter_raw() if b"[DONE]" in piece]
    assert wholes == [1]


async def test_what_curl_and_older_clients_do(origin):
    body = json.dumps(ASKED).encode()
    async with connected(origin) as (reader, writer):
        writer.write(head(body, "Expect: 100-continue"))
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(body + b"HEAD / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        await reader.readuntil(REPLY.encode())
        writer.write(head(body, version="1.0") + body)
        rest = await reader.read()
    assert (rest.count(b"HTTP/1.1 200 OK"), rest.count(REPLY.encode())) == (2, 1)
    assert b"<html" not in rest


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"\x16\x03\x01 not HTTP\r\n\r\n", b"400"),
        (b"GET / HTTP/1.0\r\n\r\n", b"403"),
        (b"GET http://localhost/ HTTP/1.0\r\nHost: localhost\r\n\r\n", b"400"),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", b"400"),
        (b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99999999\r\n\r\n", b"413"),
        pytest.param(b"GET / HTTP/1.1\r\nCookie: " + b"a" * 70_000, b"431", id="long head"),
    ],
)
async def test_bad_http_gets_a_clear_answer(origin, request_bytes, status):
    async with connected(origin) as (reader, writer):
        writer.write(request_bytes)
        answer = await reader.read()
    assert answer.split()[1] == status
    assert json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["message"]


async def test_a_body_with_no_length_is_bounded_too(http, monkeypatch):
    monkeypatch.setattr("underseal_core.minimal.MAX_REQUEST_BYTES", 1 << 20)

    async def pieces():
        for _ in range(8):
            yield bytes(1 << 20)

    assert (await http.post(CHAT, content=pieces())).status_code == 413


async def test_the_status_page_and_its_facts(http):
    page = await http.get("/")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    for path in re.findall('(?:src|href)="(?!data:)([^"]+)"', page.text):
        assert path.startswith("page.")
        assert (await http.get(path)).status_code == 200
    facts = (await http.get("/status.json")).json()
    assert facts["report"]["ok"]
    assert facts["report"]["simulated"]
    assert facts["releases"][0]["models"][0]["name"] == NAME


@pytest.mark.parametrize("flag", ["hold", "allow-simulated", "allow-shared-cache"])
def test_each_flag_reaches_the_client(sandbox, monkeypatch, flag):
    given = {}

    def client(service, **options):
        given.update(options)
        raise SystemExit

    monkeypatch.setattr("underseal._cli.main.AsyncClient", client)
    with pytest.raises(SystemExit):
        app(["proxy", "--service", str(sandbox.service), f"--{flag}"])
    assert [name for name in given if given[name]] == [flag.replace("-", "_")]


# Without the servers' libraries, and without what Windows lacks. The first two adapt by themselves.
PLAIN = """
import asyncio, filelock, os, select, signal, socket, sys
sys.modules.update(dict.fromkeys("aiohttp uvloop httptools fcntl termios resource pwd grp".split()))
del asyncio.SelectorEventLoop.add_signal_handler, select.poll, signal.SIGHUP, signal.SIGUSR1
del os.fork, os.register_at_fork, socket.SO_REUSEPORT, socket.MSG_DONTWAIT
from underseal.__main__ import main
main()
"""


def test_the_command_runs_on_a_plain_install_of_any_system(sandbox, model):
    command = [sys.executable, "-c", PLAIN, "proxy", "--service", sandbox.service]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--listen", "127.0.0.1:0"], **pipes) as process:
        try:
            base_url = process.stdout.readline().split()[-1]
            with httpx.Client(base_url=base_url, trust_env=False, timeout=60) as http:
                assert REPLY in http.post("chat/completions", json=ASKED).text
                model.delay = 3600
                with http.stream(
                    "POST", "chat/completions", json=ASKED | {"stream": True}
                ) as open_:
                    process.send_signal(signal.SIGTERM)
                    with pytest.raises(httpx.RemoteProtocolError):
                        open_.read()
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0
    assert "NO_PROXY=127.0.0.1" in errors
    assert errors.endswith("there is no hardware protection.\n")
