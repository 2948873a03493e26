"""`underseal run`."""

import asyncio
import os
import pty
import signal
import socket
import subprocess
import sys

import pytest

import underseal
from underseal._cli.proxy import environment
from underseal._cli.proxy.launch import with_proxy
from underseal_sandbox.parties.model import GREETING, NAME

APP = """
import json, os, sys
from urllib.request import Request, urlopen
asked = {"model": os.environ["OPENAI_MODEL"], "messages": [{"role": "user", "content": "hi"}]}
key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
print(urlopen(Request(url, json.dumps(asked).encode(), key)).read().decode())
print(urlopen(os.environ["OLLAMA_HOST"] + "/api/tags").status, sys.argv[1:])
print(url.split("/")[2])
try:
    urlopen(url)
except OSError as error:
    sys.exit(error.status - 394)
"""


async def test_an_app_is_served_past_its_web_proxy_until_it_ends(shared, monkeypatch, capfd, port):
    client = underseal.AsyncClient(shared.service)
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{port}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert await with_proxy(client, [sys.executable, "-c", APP, "--a b"], None) == 7
    answer, tags, address = capfd.readouterr().out.splitlines()
    assert GREETING + "hi" in answer
    assert tags == "200 ['--a b']"
    with pytest.raises(ConnectionRefusedError):
        await asyncio.open_connection(*address.split(":"))


async def test_dspy_finds_the_proxy_under_each_providers_prefix(shared, capfd):
    """It reads PREFIX_API_BASE, or else uses the provider's own address, and adds no `/v1`."""
    app = """
import os
from urllib.request import Request, urlopen
for prefix in ("OPENAI", "ANTHROPIC", "OLLAMA", "OLLAMA_CHAT"):
    key = "ollama" if "OLLAMA" in prefix else os.environ[prefix + "_API_KEY"]
    url = os.environ[prefix + "_API_BASE"] + "/models"
    print(urlopen(Request(url, headers={"authorization": "Bearer " + key})).status)
"""
    await with_proxy(underseal.AsyncClient(shared.service), [sys.executable, "-c", app], None)
    assert capfd.readouterr().out.split() == ["200"] * 4


async def test_nobody_can_take_the_port_while_a_process_of_the_app_lives_on(shared, capfd):
    reading, writing = os.pipe()
    os.set_inheritable(reading, True)
    app = (
        "import os\n"
        "print(os.environ['ANTHROPIC_BASE_URL'].split(':')[2], flush=True)\n"
        f"if not os.fork(): os.setsid(); os.read({reading}, 1)"
    )
    try:
        await with_proxy(underseal.AsyncClient(shared.service), [sys.executable, "-c", app], None)
        address = "127.0.0.1", int(capfd.readouterr().out)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(address).close()
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection(*address)
    finally:
        os.close(reading)
        os.close(writing)


@pytest.mark.parametrize(
    ("program", "model", "why"),
    [("no-such-program", None, "no program named"), ("true", "other", f"use one of: {NAME}")],
)
async def test_a_wrong_name_is_said_before_anything_runs(shared, program, model, why):
    with pytest.raises(underseal.ConfigError, match=why):
        await with_proxy(underseal.AsyncClient(shared.service), [program], model)


def test_ctrl_c_reaches_the_app_once_and_a_signal_that_ends_it_is_reported(shared):
    app = (
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, taken := {signal.SIGINT, signal.SIGUSR1})\n"
        "print(flush=True)\n"
        "while True: print(signal.sigwait(taken).name, flush=True)"
    )
    command = [sys.executable, "-m", "underseal", "run", "--service", shared.service]
    on_terminal = (
        "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL); out = os.dup(1);"
        "os.login_tty(0); os.dup2(out, 1); os.execv(sys.argv[1], sys.argv[1:])"
    )
    ours, theirs = pty.openpty()
    arguments = [sys.executable, "-c", on_terminal, *command, sys.executable, "-c", app]
    with subprocess.Popen(arguments, stdin=theirs, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            process.send_signal(signal.SIGSTOP)  # So that two could not merge into one.
            os.write(ours, b"\x03")
            assert process.stdout.readline() == "SIGINT\n"
            process.send_signal(signal.SIGCONT)
            for _ in range(2):
                process.send_signal(signal.SIGUSR1)
                assert process.stdout.readline() == "SIGUSR1\n"
            process.terminate()
            assert process.wait(60) == 128 + signal.SIGTERM
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_the_app_gets_no_real_key_and_no_way_around_the_proxy():
    real = ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "UNDERSEAL_API_KEY", "CLAUDE_CODE_USE_VERTEX")
    given = dict.fromkeys(real, "real") | {"HOME": "/home"}
    variables = environment.for_app(given, "http://127.0.0.1:1", "fresh", "m{x}")
    assert "real" not in variables.values()
    assert (variables["HOME"], variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"]) == ("/home", "m{x}")


@pytest.mark.parametrize(
    ("given", "merged"),
    [
        ({}, "127.0.0.1"),
        ({"NO_PROXY": "a, b", "no_proxy": "b,.c,"}, "a,b,.c,127.0.0.1"),
        ({"no_proxy": "*"}, "*"),
    ],
)
def test_no_proxy_is_merged_with_the_users(given, merged):
    variables = environment.for_app(given, "http://127.0.0.1:1", "k", "m")
    assert variables["NO_PROXY"] == variables["no_proxy"] == merged
