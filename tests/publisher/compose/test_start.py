"""Runs the first programs of a node's services, with stand-ins for what they start."""

import ast
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.compose import digest, node_compose, read
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.protocol.gateway_config import ENV_CONFIG, UNMEASURED
from underseal_gateway.commands.weights import CHECKED, fetch_weights

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

STRAY = "LLAMA_ARG_LOG_FILE VLLM_LOGGING_LEVEL OLLAMA_DEBUG PYTHONHOME PYTHONPATH HTTPS_PROXY PATH"
STRAY += " SSLKEYLOGFILE SSL_CERT_FILE OPENSSL_CONF BASH_ENV ENV LD_PRELOAD LD_AUDIT HOME"
ENV_FILE = dict.fromkeys([*STRAY.split(), *UNMEASURED, ENV_CONFIG], "stray")
# /proc shows the variables as they were given, before Python adds any.
SHOW = "import sys; print((open('/proc/self/environ').read().split(chr(0))[:-1], sys.argv[1:]))"
STAND_IN = [sys.executable, "-ISc", SHOW]


def start(service, entrypoint):
    """As Compose would: `environment` overrides `env_file`, and `$$` is a dollar sign."""
    words = [word.replace("$$", "$") for word in (*entrypoint, *service.get("command", ()))]
    environment = ENV_FILE | service["environment"]
    return subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True)


def outcome(process):
    variables, arguments = ast.literal_eval(process.communicate(timeout=60)[0])
    return dict(each.split("=", 1) for each in variables), arguments


def server_on(folder, server="llama.cpp"):
    service = read(node_compose(server=server))["services"]["model-1"]
    words = service["entrypoint"][: -len(PROFILES[server].program)]
    return service, [word.replace("/weights/", f"{folder}/") for word in words] + STAND_IN


def check_weights(folder):
    (folder / "model.gguf").write_text("weights")
    url = "https://unused.invalid"
    fetch_weights("llama.cpp", url, digest("weights"), folder, mark_boot=True)


@pytest.mark.parametrize("server", PROFILES)
def test_a_server_gets_only_measured_variables(server, tmp_path):
    check_weights(tmp_path)
    service, entrypoint = server_on(tmp_path, server)
    variables, arguments = outcome(start(service, entrypoint))
    assert arguments == service["command"]
    assert variables["HOME"] == "/tmp"
    assert "stray" not in variables.values()
    assert not variables.keys() & UNMEASURED


@pytest.mark.parametrize("name", ["gateway", "weights-1"])
def test_the_gateways_image_gets_only_its_own_variables(name):
    service = read(node_compose(server="vllm"))["services"][name]
    entrypoint = [sys.executable, *service["entrypoint"][1:-1], *STAND_IN]
    variables, arguments = outcome(start(service, entrypoint))
    own = {k: v for k, v in service["environment"].items() if k.startswith("UNDERSEAL_") and v}
    assert (variables, arguments) == (own, service.get("command", []))
    assert len(own) == (4 if name == "gateway" else 0)


def test_a_server_waits_for_a_check_made_in_this_boot(tmp_path):
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    for planted in ("", "00000000-0000-4000-8000-000000000000"):
        (tmp_path / f"{CHECKED}{planted}").symlink_to(boot_id)
    with start(*server_on(tmp_path)) as process:
        try:
            time.sleep(0.3)
            assert process.poll() is None
            check_weights(tmp_path)
            assert outcome(process)[1][0] == "--model"
        finally:
            process.kill()
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {"model.gguf", CHECKED + boot_id.read_text().strip()}
