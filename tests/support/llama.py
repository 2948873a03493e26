"""llama.cpp serving SmolLM2 on loopback. Run as a module, it is `make demo-llm`."""

import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from support.data import ROOT
from underseal_sandbox.ports import reserved

MODEL = "smollm2"
SERVER = ROOT / ".cache/llm/llama/bin/llama-server"
WEIGHTS = ROOT / ".cache/llm/smollm2.gguf"
# What a release must give the server: no shared cache, no logs, no other routes, no network.
PRIVATE = (
    *("--no-cache-prompt", "--cache-ram", "0"),
    *("--log-disable", "--no-slots", "--no-ui", "--offline"),
)


@contextmanager
def serve(flags=PRIVATE):
    """Gives the server's origin once the model has loaded."""
    if not (SERVER.exists() and WEIGHTS.exists()):
        raise RuntimeError("the model is not installed; run: make .cache/llm/installed")
    with reserved() as port, _serve_at(port, flags) as origin:
        yield origin


@contextmanager
def _serve_at(port, flags):
    origin = f"http://127.0.0.1:{port}"
    command = [SERVER, "--model", WEIGHTS, "--alias", MODEL, "--ctx-size", "2048", "--threads", "1"]
    command += ["--host", "127.0.0.1", "--port", str(port), *flags]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            _wait_until_loaded(server, origin)
            yield origin
        finally:
            server.kill()


def _wait_until_loaded(server, origin):
    deadline = time.monotonic() + 100
    with httpx.Client(trust_env=False) as http:
        while server.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{origin}/health").is_success:
                    return
            time.sleep(0.1)
    raise RuntimeError("llama-server did not start")


@pytest.fixture(scope="module")
def llama():
    """Import this into a test module to use it."""
    with serve() as origin:
        yield origin


if __name__ == "__main__":
    with serve() as backend:
        demo = [sys.executable, "-m", "underseal_sandbox", "demo", "--backend", backend]
        sys.exit(subprocess.call([*demo, "--model", MODEL, "--", *sys.argv[1:]]))
