"""Docker Compose and Kubernetes' schemas read the files in compose/ as we mean them."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import trustme
import yaml

from support.compose import awkward_nodes, filled, node_compose, read
from support.data import ROOT
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.protocol.gateway_config import ENV_CONFIG, UNMEASURED

COMPOSE = ROOT / "compose"
PROGRAM = ROOT / ".cache/docker-compose/bin/docker-compose"
NODES = sorted(COMPOSE.glob("node/*.yaml"))
DSTACK = sorted(COMPOSE.glob("node/*.json"))
NODE = node_compose(server="vllm", gpu=True)
SAME = "image", "user", "entrypoint", "command", "read_only", "restart", "logging", "attach"
SAME += "security_opt", "healthcheck", "networks"


def config(path, environment=None, *options):
    """What Docker Compose would run. This command needs no Docker engine."""
    command = [PROGRAM, "--file", path, *options, "config", "--format=json"]
    return json.loads(subprocess.check_output(command, env=environment or {}))


def config_of(compose, folder, environment=None, env_file=""):
    (folder / "compose.yaml").write_bytes(compose)
    (folder / "usr").mkdir(exist_ok=True)
    (folder / "usr/.env").write_text(env_file)
    return config(folder / "compose.yaml", environment)


@pytest.mark.parametrize(
    "compose",
    [*map(filled, NODES), *awkward_nodes(25)],
    ids=[*(path.stem for path in NODES), *range(25)],
)
def test_compose_runs_what_the_release_check_read(compose, tmp_path):
    ours, theirs = read(compose), config_of(compose, tmp_path)
    assert theirs["services"].keys() == ours["services"].keys()
    for name, service in ours["services"].items():
        found = theirs["services"][name]
        for key in SAME:
            assert found.get(key) == service.get(key)
        secrets = dict.fromkeys(UNMEASURED, "")
        assert found["environment"] == service["environment"] | secrets
        devices = [f"{each['source']}:{each['target']}" for each in found.get("devices", ())]
        assert devices == service.get("devices", [])
        if name.startswith("model"):
            network = theirs["networks"][name]
            assert network["internal"]
            assert network["driver_opts"] == {"com.docker.network.bridge.inhibit_ipv4": "true"}
            assert (found["attach"], found["restart"]) == (False, "always")
            assert [(v["type"], v["read_only"]) for v in found["volumes"]] == [("volume", True)]
    gateway, plan = theirs["services"]["gateway"], plan_of(compose, "node.yaml")
    assert gateway["environment"][ENV_CONFIG] == plan.config_text
    assert [(p["published"], p["target"]) for p in gateway["ports"]] == [(str(plan.port), 8443)]


@pytest.mark.parametrize(
    "document",
    [*map(filled, DSTACK), *awkward_nodes(10, "dstack")],
    ids=[*(path.stem for path in DSTACK), *range(10)],
)
def test_compose_runs_what_was_read_in_a_dstack_document(document, tmp_path):
    plan, fields = plan_of(document, "app-compose.json"), json.loads(document)
    compose = f"{fields['docker_compose_file']}\n".encode()
    ours, theirs = read(compose)["services"], config_of(compose, tmp_path)["services"]
    assert json.loads(_variables(tmp_path / "compose.yaml")) in ({}, [], None)
    assert theirs.keys() == ours.keys()
    for name, service in ours.items():
        for key in (*SAME, "environment", "network_mode"):
            assert theirs[name].get(key) == service.get(key)
    mounts = {
        name: [(v["type"], v["source"], v["target"], v["read_only"]) for v in service["volumes"]]
        for name, service in theirs.items()
    }
    weights = [("bind", fields["verity_volumes"][0]["target"], "/weights", True)]
    gateway = [
        ("bind", "/var/run/dstack.sock", "/var/run/dstack.sock", True),
        ("bind", "/dstack/.host-shared/.user-config", "/run/user-config", True),
    ]
    assert mounts == {"gateway": gateway, "model-1": weights, "weights-1": weights}
    assert theirs["gateway"]["environment"] == {ENV_CONFIG: plan.config_text}
    reserved = theirs["model-1"].get("deploy", {}).get("resources", {}).get("reservations")
    assert bool(reserved) == plan.config.hardware.gpu


def _variables(path):
    command = [PROGRAM, "--file", path, "config", "--variables", "--format=json"]
    return subprocess.check_output(command, env={})


def test_the_env_file_gives_no_secret_or_loader_setting_to_any_container(tmp_path):
    names = [*UNMEASURED, "LD_PRELOAD", "LD_LIBRARY_PATH", "NVIDIA_VISIBLE_DEVICES", "OTHER"]
    env_file = "".join(f"{name}=stray\n" for name in [*names, ENV_CONFIG])
    for name, service in config_of(NODE, tmp_path, env_file=env_file)["services"].items():
        reached = {key for key, value in service["environment"].items() if value == "stray"}
        # The first program drops these.
        assert reached == {"OTHER"} | (set() if name == "gateway" else {ENV_CONFIG})


@pytest.mark.parametrize("text", ["1_0", "0b1", "0X1f", "1_0.5", "2027-1-2"])
def test_what_the_check_will_not_take_for_text_is_none_to_compose(text, tmp_path):
    compose = NODE.replace(b"- smol:135m", f"- {text}".encode())
    with pytest.raises(ConfigError, match="parsers differ"):
        plan_of(compose, "node.yaml")
    with suppress(subprocess.CalledProcessError):
        assert text not in config_of(compose, tmp_path)["services"]["model-1"]["command"]


def test_the_environment_reaches_only_the_variables_of_the_closed_list(tmp_path):
    text = "line one\n    privileged: true\n'\""
    names = [*UNMEASURED, ENV_CONFIG, "USER", "HF_HUB_OFFLINE", "LD_PRELOAD"]
    bare, given = config_of(NODE, tmp_path), config_of(NODE, tmp_path, dict.fromkeys(names, text))
    environment = given["services"]["gateway"]["environment"]
    for name in ("UNDERSEAL_TLS_CERTIFICATE", "UNDERSEAL_TLS_KEY", "UNDERSEAL_RELAY_CREDENTIAL"):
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


@pytest.mark.parametrize("path", ["relay/config/relay.toml", "kubernetes/relay.toml"])
def test_the_relay_accepts_its_configuration(path, tmp_path):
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
