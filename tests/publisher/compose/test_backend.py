"""What `release` allows in a remote backend's compose file."""

import re
from dataclasses import replace

import pytest

from support.compose import (
    SERVER_IMAGE,
    backend_compose,
    idle_service,
    node_compose,
    plan_with_backend,
    read,
)
from support.data import ROOT
from underseal_core.errors import ConfigError
from underseal_core.node_file.check import plan_of
from underseal_core.node_file.common.servers import PROFILES
from underseal_core.node_file.secretvm.backend import check_backend
from underseal_core.node_file.secretvm.stable_yaml import dump

BACKEND = f"""\
services:
  model:
    image: {SERVER_IMAGE}
    command: [--model, /m.gguf, --port=8443, --log-disable, --no-slots, --no-ui,
      --no-cache-prompt, --cache-ram, '0', --slot-prompt-similarity=0, --offline,
      --no-mmap, --parallel=2]
    ports: ['443:8443']
    ulimits: {{stack: 943718400}}
    attach: false
    logging: {{driver: none}}
    devices: [/dev/nvidiactl, /dev/nvidia-uvm, /dev/nvidia-uvm-tools, /dev/nvidia1]
    deploy: {{resources: {{reservations: {{devices: [{{capabilities: [gpu]}}]}}}}}}
    environment:
      LLAMA_API_KEY: ${{LLAMA_API_KEY}}
  proxy:
    image: {SERVER_IMAGE}
    command: [sh, -c, 'exec serve $$HOME']
    configs: [template]
    attach: False
    logging:
      driver: none
  idle:
    image: {SERVER_IMAGE}
    entrypoint: [sleep, infinity]
    network_mode: none
configs:
  template:
    content: text
x-secretvm: {{private_mode: true, endpoints_mask: "01000"}}
"""
PORTS, KEY = "ports: ['443:8443']", "LLAMA_API_KEY: ${LLAMA_API_KEY}"
DEPLOYED = backend_compose("vllm").decode()
HOME = "      - HOME=/tmp\n"


def check(text, *servers, gpu=True):
    plan = plan_with_backend(text.encode(), *servers or ["llama.cpp"], gpu=gpu)
    check_backend(text.encode(), "backend.yaml", plan)


def refusal(text, old, new, *servers):
    assert old in text
    with pytest.raises(ConfigError) as caught:
        check(text.replace(old, new, 1), *servers)
    return str(caught.value)


def test_a_backend_may_take_its_api_key_from_the_host():
    check(BACKEND)
    check(DEPLOYED.replace(HOME, HOME + "      - VLLM_API_KEY=${VLLM_API_KEY}\n"), "vllm")


@pytest.mark.parametrize("server", PROFILES)
@pytest.mark.parametrize("gpu", [True, False])
def test_a_server_may_run_as_on_a_node_but_not_pass_for_another(server, gpu):
    services = read(node_compose(server=server, gpu=gpu))["services"]
    fetch = services["weights-1"] | {
        key: services["model-1"][key] for key in ("attach", "logging", "healthcheck")
    }
    model = services["model-1"]
    text = dump(
        {"services": {"model": model, "weights": fetch, "idle": idle_service(model)}}
    ).decode()
    check(text, server, gpu=gpu)
    for other in PROFILES.keys() - {server}:
        with pytest.raises(ConfigError, match=r"services\.model\.entrypoint: must be"):
            check(text, other, gpu=gpu)
        with pytest.raises(ConfigError, match=f"has no {other} server"):
            check(text, server, other, gpu=gpu)


def test_the_example_in_the_manual_passes():
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/compose.md").read_text(), re.DOTALL)[1]
    text = text.replace("_SERVER_IMAGE_", SERVER_IMAGE)
    check(text)
    assert dump(read(text.encode())).decode() == text


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (SERVER_IMAGE, "vllm:latest", "3: services.model.image: an image needs its digest"),
        (", --parallel=2", "", "services.model.command: lacks `--parallel`"),
        (PORTS, "build: '.'", "services.model.build: not allowed: builds an image"),
        (PORTS, "env_file: [usr/.env]", "entrypoint: with `env_file`, it must be"),
        (PORTS, "extends: {file: other.yaml}", "services.model.extends: not allowed"),
        (PORTS, "profiles: [spy]", "services.model.profiles: not allowed"),
        (PORTS, "provider: {type: plugin}", "services.model.provider: not allowed: not known"),
        ("services:", "include: [other.yaml]\nservices:", "1: include: not allowed"),
        ("content: text", "file: usr/.env", "configs.template.file: not allowed"),
        ("content: text", "environment: CODE", "configs.template.environment: not allowed"),
        ("content: text", "content: ${CODE}", "`${CODE}` is not allowed"),
        ("$$HOME", "$$$FLAGS", "command[2]: `$FLAGS` is not allowed"),
        ("$$HOME", "${VLLM_API_KEY}", "command[2]: `${VLLM_API_KEY}` is not allowed"),
        (KEY, "LD_PRELOAD: ${LD_PRELOAD}", "`${LD_PRELOAD}` is not allowed"),
        (KEY, "LD_PRELOAD:", "a variable with no value"),
        (KEY, "- LD_PRELOAD", "a bare name takes its value from the host"),
        (PORTS, "<<: {env_file: usr/.env}", "merge keys"),
        (
            "configs: [template]",
            "entrypoint: [/usr/bin/env, -i, sh, -c, 'VLLM_API_KEY=${VLLM_API_KEY}']",
            "entrypoint[4]: `${VLLM_API_KEY}` is not allowed",
        ),
        (
            "configs: [template]",
            "entrypoint: [/usr/bin/env, -i, -S, 'A=$${A} sh']\n    env_file: [usr/.env]",
            "proxy.entrypoint: with `env_file`, it must be",
        ),
    ],
)
def test_nothing_else_comes_from_outside_the_file(old, new, reason):
    assert reason in refusal(BACKEND, old, new)


def test_each_unsafe_flag_is_named():
    message = refusal(BACKEND, "--offline", "--offline, --verbose, --slots, --cache-prompt")
    assert re.findall(r"command\[\d+\]: `(\S+)` is not allowed", message) == [
        "--verbose",
        "--slots",
        "--cache-prompt",
    ]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("--log-disable, ", "", "command: lacks `--log-disable`"),
        ("943718400", "8388608", "ulimits.stack"),
        ("--offline", "--offline, -v", "`-v` is not allowed"),
        ("--offline", "--offline=false", "`--offline` must have no value"),
        ("--offline", "--offline, --cache-ram=8192", "`--cache-ram` must have the value 0"),
        ("--offline", "--offline, --threads", "`--threads` must have a value"),
        ("--offline", "--offline, HOME=/tmp", "`HOME` is not allowed"),
        ("/m.gguf", "--verbose", "`--model` must have a value"),
        (KEY, "LLAMA_ARG_ENDPOINT_SLOTS: '1'", "`LLAMA_ARG_ENDPOINT_SLOTS` is not allowed"),
        (KEY, "LD_LIBRARY_PATH: /mnt", "`LD_LIBRARY_PATH` must have the value"),
        (PORTS, "entrypoint: [llama-server, --verbose]", "entrypoint: must be absent, or"),
        (PORTS, "entrypoint: llama-server --verbose", "entrypoint: must be absent, or"),
        ("  proxy:", "  second:", "services.second.command: lacks"),
        ("  model:", "  weights:", "has no llama.cpp server"),
        ("  model:", "  empty:\n  model:", "services.empty: must be a mapping"),
        ("attach: false", "attach: no", "model.attach: must be false"),
        ("    attach: False\n", "", "proxy.attach: is missing"),
        ("  idle:", "  weights:", "has no service `idle`"),
        ("network_mode: none", "network_mode: host", "idle.network_mode: must be"),
        ("network_mode: none", "network_mode: none\n    attach: false", "stays attached"),
        ("network_mode: none", "network_mode: none\n    volumes: ['/:/vm']", "sees nothing"),
        (PORTS, "network_mode: none", "model.network_mode: not allowed"),
        ("{driver: none}", "{driver: journald}", "can hold prompts"),
        (", /dev/nvidia1", "", "each /dev/nvidiaN"),
        ("/dev/nvidia1", "/dev/nvidia1, /dev/mem", "each /dev/nvidiaN"),
        ("reservations", "limits", "must reserve the GPUs"),
        ("configs: [template]", "devices: [/dev/nvidia0]", "only a server gets GPUs"),
        ("01000", "11000", "closes the VM's logs"),
    ],
)
def test_a_backend_keeps_to_its_servers_profile(old, new, reason):
    assert reason in refusal(BACKEND, old, new)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (HOME, HOME + "      - VLLM_LOGGING_LEVEL=DEBUG\n", "`VLLM_LOGGING_LEVEL` is not allowed"),
        ("      - HF_HUB_OFFLINE=1\n", "", "entrypoint: lacks `HF_HUB_OFFLINE=1`"),
        ("      - serve\n", "      - serve\n      - --enable-log-requests\n", "must be absent"),
        ("      - /weights\n", "      - some/hub-model\n", "must start with an argument like"),
        ("    command:\n", "    command: /weights\n    expose:\n", "must be a list"),
        ('      LD_PRELOAD: ""\n', "", "environment.LD_PRELOAD: is missing"),
        ('LD_AUDIT: ""', 'LD_AUDIT: ""\n      LD_DEBUG: all', "`LD_DEBUG` is not allowed"),
        ("disable: true", "test: [CMD, curl]", "healthcheck.disable: is missing"),
        ("usr/.env", "other.env", "this one file"),
    ],
)
def test_a_deployed_backend_keeps_the_env_file_from_its_server(old, new, reason):
    assert reason in refusal(DEPLOYED, old, new, "vllm")


def test_the_backend_of_an_outdated_file_is_judged_as_it_was():
    old = f"services:\n  m:\n    image: {SERVER_IMAGE}\n    command: [--verbose]\n".encode()
    plan = replace(plan_with_backend(old, "vllm"), outdated=True)
    check_backend(old, "backend.yaml", plan)
    with pytest.raises(ConfigError, match="env_file: not allowed"):
        check_backend(old + b"    env_file: [usr/.env]\n", "backend.yaml", plan)


def test_a_reranker_must_say_so_in_a_backend_and_in_a_node():
    assert "needs the ability rerank" in refusal(BACKEND, "--offline", "--offline, --reranking")
    flag = b"      - --no-mmap\n"
    with pytest.raises(ConfigError, match="needs the ability rerank"):
        plan_of(node_compose().replace(flag, flag + b"      - --reranking\n"), "node")
