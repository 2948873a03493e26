"""llama.cpp serving SmolLM2 on loopback. Run as a module, it is `make demo-llm`."""

import os
import select
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from socketserver import ThreadingTCPServer
from tempfile import TemporaryDirectory

import httpx
import pytest

from support.data import ROOT
from underseal_sandbox.ports import reserved

MODEL = "smollm2"
SERVER = ROOT / ".cache/llm/llama/bin/llama-server"
WEIGHTS = ROOT / ".cache/llm/smollm2.gguf"
# What a release must give the server: no shared cache, no logs, no other routes, no network.
PRIVATE = (
    *("--no-cache-prompt", "--cache-ram", "0", "--slot-prompt-similarity", "0"),
    *("--log-disable", "--no-slots", "--no-ui", "--offline", "--no-mmap"),
)
# It can call home, so it gets a network of its own. That needs no root where Linux allows it.
UNSHARE = ("unshare", "--map-root-user", "--net")


def is_alone():
    """Whether this process has no network but loopback."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def can_unshare():
    found = shutil.which(UNSHARE[0])
    return bool(found) and not subprocess.call([*UNSHARE, "true"], stderr=subprocess.DEVNULL)


@contextmanager
def serve(flags=PRIVATE, *, apart=True):
    """Gives the server's origin once the model has loaded. It runs `apart` from the network."""
    if not (SERVER.exists() and WEIGHTS.exists()):
        raise RuntimeError("the model is not installed; run: make .cache/llm/installed")
    command = [SERVER, "--model", WEIGHTS, "--alias", MODEL, "--ctx-size", "2048", "--threads", "1"]
    with ExitStack() as stack:
        home = stack.enter_context(TemporaryDirectory())
        if is_alone() or not apart:
            port = stack.enter_context(reserved())
            command += ["--host", "127.0.0.1", "--port", str(port)]
        elif can_unshare():
            port = stack.enter_context(_leading_to(f"{home}/llama.sock"))
            command = [*UNSHARE, *command, "--host", f"{home}/llama.sock"]
        else:
            raise RuntimeError(f"llama.cpp must be kept off the network: {' '.join(UNSHARE)} fails")
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        environment = {"HOME": home, "PATH": os.environ["PATH"]}
        server = stack.enter_context(subprocess.Popen([*command, *flags], env=environment, **quiet))
        stack.callback(server.kill)
        _wait_until_loaded(server, origin := f"http://127.0.0.1:{port}")
        yield origin


@contextmanager
def _leading_to(path):
    """Gives a port of loopback whose connections go on to a socket file."""

    def join(outer, *_):
        outer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with socket.socket(socket.AF_UNIX) as inner, suppress(OSError):
            inner.connect(path)
            other = {outer: inner, inner: outer}
            while True:
                for end in select.select(other, [], [])[0]:
                    if not (data := end.recv(1 << 16)):
                        return
                    other[end].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), join) as bridge:
        bridge.daemon_threads = True
        threading.Thread(target=bridge.serve_forever, daemon=True).start()
        try:
            yield bridge.server_address[1]
        finally:
            bridge.shutdown()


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
    if not (apart := is_alone() or can_unshare()):
        print("note: no network namespace here, so llama.cpp has only --offline", file=sys.stderr)
    with serve(apart=apart) as backend:
        demo = [sys.executable, "-m", "underseal_sandbox", "demo", "--backend", backend]
        sys.exit(subprocess.call([*demo, "--model", MODEL, "--", *sys.argv[1:]]))
