"""Docker Compose and Kubernetes' schemas read the files in compose/ as we mean them."""

import json
import shutil
import subprocess
import sys

import pytest
import trustme
import yaml

from support.compose import filled, node_compose
from support.data import ROOT
from underseal_core.gateway_config import ENV_CONFIG, UNMEASURED
from underseal_publisher.compose import plan_of

COMPOSE = ROOT / "compose"
NODES = sorted((COMPOSE / "node").iterdir())
NODE = node_compose(server="vllm", gpu=True)


def config(path, environment=None, *options):
    """What Docker Compose would run. This command needs no Docker engine."""
    program = ROOT / ".cache/docker-compose/bin/docker-compose"
    command = [program, "--file", path, *options, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=environment or {}))


def config_of(compose, folder, environment=None):
    (folder / "compose.yaml").write_bytes(compose)
    return config(folder / "compose.yaml", environment)


@pytest.mark.parametrize("path", NODES, ids=lambda path: path.stem)
def test_compose_runs_what_the_release_check_read(path, tmp_path):
    assert "gateway" in config(path)["services"]
    compose = filled(path)
    ours, theirs = yaml.safe_load(compose), config_of(compose, tmp_path)
    assert theirs["services"].keys() == ours["services"].keys()
    for name, service in ours["services"].items():
        read = theirs["services"][name]
        for key in ("image", "user", "command", "read_only", "restart", "logging", "security_opt"):
            assert read.get(key) == service.get(key)
        assert read["networks"] == service["networks"]
        measured = {k: v for k, v in service.get("environment", {}).items() if k not in UNMEASURED}
        assert measured.items() <= read.get("environment", {}).items()
        if name.startswith("model"):
            assert theirs["networks"][name]["internal"]
            assert [(v["type"], v["read_only"]) for v in read["volumes"]] == [("volume", True)]
    environment = theirs["services"]["gateway"]["environment"]
    assert environment[ENV_CONFIG] == plan_of(compose, path.name).config_text


def test_the_environment_reaches_only_the_variables_of_the_closed_list(tmp_path):
    text = "line one\n    privileged: true\n'\""
    names = [*UNMEASURED, ENV_CONFIG, "USER", "HF_HUB_OFFLINE", "LD_PRELOAD"]
    bare, given = config_of(NODE, tmp_path), config_of(NODE, tmp_path, dict.fromkeys(names, text))
    environment = given["services"]["gateway"]["environment"]
    for name in UNMEASURED & environment.keys():
        assert environment[name] == text
        environment[name] = ""
    assert given == bare


def test_a_pem_file_survives_the_env_file(tmp_path):
    pem = trustme.CA().private_key_pem.bytes().decode()
    (tmp_path / ".env").write_text(f'UNDERSEAL_TLS_KEY="{pem}"\n')
    gateway = config_of(NODE, tmp_path)["services"]["gateway"]
    assert gateway["environment"]["UNDERSEAL_TLS_KEY"] == pem


@pytest.mark.parametrize(
    "saved",
    [
        b"\xef\xbb\xbf" + NODE,
        NODE.replace(b"\n", b"\r\n"),
        NODE.replace(b"outside: {}", b"outside:"),
        NODE.replace(b": true", b": TRUE"),
    ],
    ids=["bom", "crlf", "null", "TRUE"],
)
def test_the_forms_that_the_check_accepts_mean_the_same_to_compose(saved, tmp_path):
    def meaning(compose):
        services = config_of(compose, tmp_path)["services"]
        return {name: s | {"networks": list(s["networks"])} for name, s in services.items()}

    assert plan_of(saved, "saved") == plan_of(NODE, "clean")
    assert meaning(saved) == meaning(NODE)


@pytest.mark.parametrize(
    ("stack", "service", "program"),
    [
        ("relay", "relay", "underseal_relay"),
        ("publisher", "log", "underseal_publisher"),
        ("publisher", "issuer", "underseal_publisher"),
        ("local", "sandbox", "underseal_sandbox"),
    ],
)
def test_each_other_stack_gives_its_program_options_that_it_has(stack, service, program):
    services = config(COMPOSE / stack / "compose.yaml", None, "--profile=*")["services"]
    assert services[service]["read_only"]
    # An unknown command or option is an error even beside --help.
    command = [sys.executable, "-m", program, *services[service]["command"], "--help"]
    assert "Usage:" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize(
    ("path", "stem"), [("relay/config/relay.toml", "relay"), ("kubernetes/relay.toml", "tls")]
)
def test_the_relay_accepts_its_configuration(path, stem, tmp_path):
    certificate = trustme.CA().issue_cert("relay.example")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{stem}.crt")
    certificate.private_key_pem.write_to_path(tmp_path / f"{stem}.key")
    trustme.CA().cert_pem.write_to_path(tmp_path / "gateways.crt")
    (tmp_path / "credential").write_text("secret\n")
    file = shutil.copy(COMPOSE / path, tmp_path)
    command = [sys.executable, "-m", "underseal_relay", "--config", file, "--check"]
    assert subprocess.check_output(command, text=True).startswith("/node-1 -> https://")


def validate(path):
    program = ROOT / ".cache/kubernetes/bin/kubernetes-validate"
    return subprocess.run([program, "--strict", path], capture_output=True, text=True)


def test_the_fleets_manifests_fit_the_schema(tmp_path):
    path = COMPOSE / "kubernetes" / "relay.yaml"
    result = validate(path)
    assert result.returncode == 0, result.stdout
    assert result.stdout.count(" passed ") == len(list(yaml.safe_load_all(path.read_text()))) == 4

    (tmp_path / "typo.yaml").write_text(path.read_text().replace("livenessProbe", "lifeProbe"))
    assert validate(tmp_path / "typo.yaml").returncode != 0
