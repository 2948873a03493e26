"""`underseal chat` and `underseal verify`, run as a person runs them."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from support.service import DONE, begin_stream, event, prompts, scripted_model
from underseal._cli.main import app
from underseal_core import VERSION
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING

COMMAND = [sys.executable, "-m", "underseal"]


def run(*arguments, stdin=b""):
    done = subprocess.run([*COMMAND, *arguments], input=stdin, capture_output=True, timeout=60)
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_chat_prints_the_answer_alone_on_standard_output(shared):
    status, out, err = run("chat", "--service", shared.service, "é\u2028[bold]x")
    assert (status, out) == (0, GREETING + "é\u2028[bold]x\n")
    assert "no hardware protection" in err


def test_chat_escapes_what_the_locale_lacks(shared, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert run("chat", "--service", shared.service, "é")[:2] == (0, GREETING + "\\xe9\n")


def test_chat_says_when_standard_input_is_closed(shared):
    command = ["sh", "-c", '"$@" <&-', "sh", *COMMAND, "chat", "--service", shared.service]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2
    assert "standard input is closed" in done.stderr


def test_chat_reads_a_prompt_from_standard_input(shared):
    status, out, _ = run("chat", "--service", shared.service, stdin="\ufeffone\ntwo".encode())
    assert (status, out) == (0, GREETING + "one\ntwo\n")


@pytest.mark.parametrize(("stdin", "why"), [(b" \n", "empty"), (b"caf\xe9", "not UTF-8")])
def test_chat_names_a_prompt_that_it_cannot_send(shared, stdin, why):
    status, out, err = run("chat", "--service", shared.service, stdin=stdin)
    assert (status, out) == (2, "")
    assert why in err


def test_on_a_terminal_chat_holds_a_conversation_and_the_model_cannot_command_it(shared):
    asked = []

    async def model(request):
        asked.append(await request.json())
        response = await begin_stream(request)
        await response.write(event("\x1b]0;title\x07fine") + DONE)
        return response

    ours, theirs = pty.openpty()
    os.write(ours, b"one\ntwo\n\x04")
    with scripted_model(shared, model):
        arguments = [*COMMAND, "chat", "--service", shared.service]
        subprocess.run(arguments, stdin=theirs, stdout=theirs, check=True, timeout=60)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux ends a terminal's output with EIO.
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    assert shown.count(b"fine") == 2
    assert b"\x1b" not in shown
    assert [turn["role"] for turn in asked[1]["messages"]] == ["user", "assistant", "user"]


def test_chat_fails_if_the_stream_is_cut(shared):
    async def model(request):
        response = await begin_stream(request)
        await response.write(event("half"))
        return response

    with scripted_model(shared, model):
        status, _, err = run("chat", "--service", shared.service, "hi")
    assert status == 1
    assert "broke off" in err


def test_chat_says_when_an_answer_met_its_length_limit(shared):
    async def model(request):
        response = await begin_stream(request)
        last = b'data: {"choices":[{"delta":{},"finish_reason":"length"}]}\n\n'
        await response.write(event("half") + last + DONE)
        return response

    with scripted_model(shared, model):
        result = CliRunner().invoke(app, ["chat", "--service", str(shared.service), "hi"])
    assert result.stdout == "half\n"
    assert "length limit" in result.stderr


def test_the_version_and_completion():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"underseal {VERSION}\n"
    assert "--install-completion" in CliRunner().invoke(app, ["--help"]).stdout
    typed = {"COMP_WORDS": "underseal run --trust-o", "COMP_CWORD": "2"}
    variables = {"_UNDERSEAL_COMPLETE": "complete_bash", **typed}
    result = CliRunner().invoke(app, prog_name="underseal", env=variables)
    assert result.stdout.split() == ["--trust-operator"]


def test_verify_reports_every_check(shared):
    status, out, _ = run("verify", "--service", shared.service, "--json")
    report = json.loads(out)
    assert (status, report["ok"], report["simulated"]) == (0, True, True)
    assert set(report) == {"ok", "simulated", "nodes", "cache", "trusted"}
    assert [(set(node), len(node["checks"])) for node in report["nodes"]] == [
        ({"name", "checks", "trusted", "unreachable", "warnings"}, 10)
    ]
    assert set(report["nodes"][0]["checks"][0]) == {"name", "ok", "detail"}


def test_a_failed_check_is_named_and_exits_with_1():
    with Sandbox(fault="swapped-key") as sandbox:
        status, out, _ = run("verify", "--service", sandbox.service)
        assert status == 1
        assert "FAILED key" in out
        status, out, err = run("chat", "--service", sandbox.service, "hi")
        assert (status, out) == (1, "")
        assert "the key check failed" in err
        assert not prompts(sandbox)


def test_a_wrong_service_file_is_named_with_its_key(shared, tmp_path):
    path = tmp_path / "service.toml"
    path.write_text(shared.service.read_text().replace("max_age = 3600", 'max_age = "1h"'))
    status, _, err = run("verify", "--service", path)
    assert status == 2
    assert f"{path}: log.max_age" in err
