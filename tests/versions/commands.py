"""Uses the five commands that are installed beside this Python. `make versions` runs it.

It needs no test tool, since those would raise the versions under test.
"""

import importlib
import json
import os
import pkgutil
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path

import httpx
import msgspec
from typer.main import get_command
from typer.testing import CliRunner

from support.compose import COMMIT, GATEWAY_IMAGE, SERVER_IMAGE, tdx_image
from underseal_sandbox.hardware import Factory, Vm
from underseal_sandbox.ports import reserved

COMMANDS = ("underseal", *(f"underseal_{n}" for n in ("relay", "gateway", "publisher", "sandbox")))
PATIENCE = 120


def argv(line):
    name, *arguments = shlex.split(line)
    return [Path(sys.executable).with_name(name), *arguments]


def run(line, says="", status=0):
    done = subprocess.run(argv(line), capture_output=True, text=True, timeout=PATIENCE)
    output = done.stdout + done.stderr
    assert done.returncode == status, f"{line}\n{output}"
    assert says in output, f"{line}\n{output}"
    assert "Traceback" not in output, f"{line}\n{output}"
    return done.stdout


@contextmanager
def started(line, ready):
    with subprocess.Popen(argv(line), stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not ready():
                assert process.poll() is None, f"{line} ended"
                assert time.monotonic() < deadline, f"{line} does not answer"
                time.sleep(0.1)
            yield
        finally:
            process.terminate()
    assert process.returncode == 0, line


def get(url):
    with suppress(httpx.ConnectError):
        response = httpx.get(url, trust_env=False, timeout=PATIENCE)
        return response.content if response.is_success else None


def every_module_and_help():
    """Much is imported late, and Typer reads a command's annotations only when it runs."""
    for name in ("underseal_core", "underseal_net", *COMMANDS):
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            # The libraries of these two come with the app.
            if not module.name.endswith(("pytest_plugin", "_httpx2")):
                importlib.import_module(module.name)

    assert issubclass(msgspec.DecodeError, ValueError)  # We catch it as one.

    def show(app, command, path):
        assert "Usage:" in CliRunner().invoke(app, [*path, "-h"], catch_exceptions=False).output
        for word, each in getattr(command, "commands", {}).items():
            show(app, each, [*path, word])

    for name in ("underseal._cli", "underseal_publisher.cli", "underseal_sandbox.cli"):
        app = importlib.import_module(f"{name}.main").app
        show(app, get_command(app), [])
    for line in ("relay", "gateway", "gateway doctor", "gateway fetch-weights"):
        run(f"underseal-{line} -h", f"Usage: underseal-{line}")
    for name in COMMANDS:
        run(f"{name.replace('_', '-')} --no-such-option", "--no-such-option", status=2)


def demo():
    run("underseal-sandbox demo marmalade", "You said: marmalade")


def client_and_relay():
    described = Path("sandbox.json")
    up = "underseal-sandbox up --dir . --platform snp --remote-backend --tokens"
    with started(up, described.exists), reserved() as port, reserved() as metrics:
        sandbox = json.loads(described.read_text())
        os.environ["UNDERSEAL_API_KEY"] = sandbox["api_key"]
        run("underseal verify --service service.toml --json", '"gpu"')
        run("underseal tokens --service service.toml --fill 2", "Tokens in the wallet")
        run("underseal chat --service service.toml quince", "You said: quince")

        url = f"http://127.0.0.1:{port}"
        proxy = f"underseal proxy --service service.toml --listen 127.0.0.1:{port}"
        with started(proxy, lambda: get(f"{url}/v1/models")):
            chat = {"model": sandbox["model"], "messages": [{"role": "user", "content": "fig"}]}
            answer = httpx.post(
                f"{url}/v1/chat/completions", json=chat, trust_env=False, timeout=PATIENCE
            )
            assert "You said: fig" in answer.text, answer.text

        gateway = sandbox["nodes"][0]["gateway_url"]
        Path("relay.toml").write_text(
            f'version = 1\nlisten = "127.0.0.1:{port}"\nmetrics_listen = "127.0.0.1:{metrics}"\n'
            f'workers = 2\nnodes.a = "{gateway}"\n'
        )
        with started("underseal-relay --config relay.toml", lambda: get(f"{url}/a")):
            assert get(f"{url}/a") == get(gateway)
            assert b'{outcome="relayed"}' in get(f"http://127.0.0.1:{metrics}/metrics")
            # Before 3.14.4, aiohttp logged a traceback for this, and gave no answer.
            with socket.create_connection(("127.0.0.1", port), PATIENCE) as peer:
                peer.sendall(b"GET http://[/ HTTP/1.1\r\nHost: a\r\n\r\n")
                assert b" 400 " in peer.recv(100)


def inspect():
    Path("quote").write_bytes(Vm(Factory.generate(), "tdx", "a", b"").quote(bytes(64)))
    run("underseal inspect quote", "give Intel's collateral", status=2)


def gateway():
    """Only the sandbox can start one here, for want of hardware."""
    Path("gateway.toml").write_text("version = 1")
    for command in ("underseal-gateway", "underseal-gateway doctor"):
        run(f"{command} --config gateway.toml", "error: gateway.toml", status=2)
    fetch = "fetch-weights --server vllm --url https://models.test --into w --sha256 0"
    run(f"underseal-gateway {fetch}", "64 hex digits", status=2)


def publisher():
    with reserved() as port:
        publishing(f"http://127.0.0.1:{port}")


def publishing(relay):
    def publish(line, says=""):
        return run(f"underseal-publisher {line}", says)

    row = msgspec.structs.asdict(tdx_image())
    Path("tdx.csv").write_text(f"{','.join(row)}\n{','.join(row.values())}\n")
    publish("witness init witness.test --dir witness", "witness.test+")
    publish(f"init --origin log.test --relay {relay} --issuer https://i.test --node a")
    publish(f"node add a {'a' * 32}", "is in force")
    publish("issuer rotate", "Token key")
    publish("issuer add alice --quota 5")
    compose = publish(
        "compose --service service.toml --log-url https://log.test --model m --server llama.cpp "
        f"--platform scrt-tdx --gateway-image {GATEWAY_IMAGE} --server-image {SERVER_IMAGE} "
        f"--weights-sha256 {'0' * 64} --weights-url https://models.test/m --tokens sqlite"
    )
    Path("node.yaml").write_text(compose)
    publish(f"release node.yaml --name v1 --commit {COMMIT} --registry tdx.csv", "+ release v1")
    with reserved() as port:
        url = f"http://127.0.0.1:{port}"
        serve = f"underseal-publisher serve --listen 127.0.0.1:{port}"
        with started(serve, lambda: get(f"{url}/checkpoint")):
            publish(f"monitor --service service.toml --registry tdx.csv --log {url}", "ok: ")
    publish("revoke v1", "- release v1")


def main():
    for step in (every_module_and_help, demo, client_and_relay, inspect, gateway, publisher):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["UNDERSEAL_STATE_DIR"] = f"{folder}/state"
            step()
        print(f"ok  Python {sys.version.split()[0]}  {step.__name__}", flush=True)


if __name__ == "__main__":
    main()
