"""The client on Windows' own Python, under Wine. `make windows` runs it."""

import json
import os
import subprocess

import httpx
import pytest

from support.data import ROOT
from underseal_sandbox import Sandbox
from underseal_sandbox.parties.model import GREETING

pytestmark = pytest.mark.timeout(600)

PYTHON = ROOT / ".cache/windows"


@pytest.fixture(scope="module")
def service():
    with Sandbox(nodes=2, tokens=True, relay_rate=0) as sandbox:
        yield sandbox


@pytest.fixture(scope="module")
def python(service, tmp_path_factory):
    """Starts Windows' Python. Its state goes where Windows has it by default."""
    variables = {
        "PATH": os.environ["PATH"],
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(PYTHON / "wine"),
        "WINEDEBUG": "-all",
        "WINEPATH": f"Z:{PYTHON}/Library/bin",
        "PYTHONPATH": f"Z:{ROOT}/client;Z:{ROOT}/core",
        "UNDERSEAL_API_KEY": service.api_key,
    }
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=variables, check=True)

    def start(*words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(["wine", PYTHON / "python.exe", *words], env=variables, **pipes)

    yield start
    subprocess.run(["wineserver", "--kill"], env=variables)


def output(process, status=0):
    out, errors = process.communicate()
    assert process.returncode == status, errors.decode(errors="replace")
    assert b"Traceback" not in errors
    return out.decode().strip()


def command(python, service, name, *words):
    return python("-m", "underseal", name, f"--service={service.service}", *words)


def test_verify(python, service):
    assert json.loads(output(command(python, service, "verify", "--json")))["ok"]


@pytest.mark.parametrize("prompt", ["*", "%PATH%", "é 語 🦭"])
def test_chat_leaves_a_prompt_and_its_answer_as_they_are(python, service, prompt):
    assert output(command(python, service, "chat", prompt)) == GREETING + prompt


def test_processes_share_a_wallet_and_may_wait_without_end(python, service):
    app = (
        "import sys, underseal\n"
        "with underseal.Client(sys.argv[1], timeout=None) as client:\n"
        "    asked = {'model': 'stand-in', 'prompt': 'hi'}\n"
        "    print({client.post('/v1/completions', json=asked).status_code for _ in range(4)})"
    )
    processes = [python("-c", app, service.service) for _ in range(3)]
    assert [*map(output, processes)] == ["{200}"] * 3


def test_state_is_replaced_while_another_reads_it(python, tmp_path):
    app = (
        "import pathlib, sys, threading\n"
        "from underseal_net.storage.record_file import Stored\n"
        "file = Stored(pathlib.Path(sys.argv[1]), int, '')\n"
        "file.write(1)\n"
        "threading.Timer(0.5, file.path.open().close).start()\n"
        "file.write(2)\n"
        "print(file.read())"
    )
    assert output(python("-c", app, tmp_path / "state")) == "2"


def test_the_proxy_streams_and_shows_its_status(python, service):
    with command(python, service, "proxy", "--listen=127.0.0.1:0") as process:
        try:
            origin = process.stdout.readline().split()[-1].decode().removesuffix("/v1")
            with httpx.Client(base_url=origin, trust_env=False, timeout=120) as http:
                asked = {"model": service.model, "prompt": "hi", "stream": True}
                assert http.post("/v1/completions", json=asked).text.endswith("[DONE]\n\n")
                assert http.get("/status.json").json()["report"]["ok"]
                assert "Who can see what" in http.get("/").text
        finally:
            process.kill()


def test_run_passes_on_the_status(python, service):
    app = (
        "import os, sys; from urllib.request import urlopen;"
        "print(urlopen(os.environ['OLLAMA_HOST'] + '/api/tags').status); sys.exit(7)"
    )
    words = ("--", f"Z:{PYTHON}/python.exe", "-c", app)
    assert output(command(python, service, "run", *words), status=7) == "200"


def test_ctrl_c_stops_the_proxy(python, service):
    app = (
        "import signal, threading, underseal.__main__ as main\n"
        "from underseal._cli.proxy import listen\n"
        "press = threading.Timer(0.5, signal.raise_signal, [signal.SIGINT])\n"
        "listen._announce = lambda *_: press.start()\n"
        "main.main()"
    )
    output(python("-c", app, "proxy", f"--service={service.service}", "--listen=127.0.0.1:0"))
