"""What `release` allows in a remote backend's compose file."""

import re

import pytest

from support.compose import SERVER_IMAGE
from underseal_core.errors import ConfigError
from underseal_publisher.compose import check_backend

BACKEND = f"""\
services:
  model:
    image: {SERVER_IMAGE}
    command: [sh, -c, 'exec serve $$HOME']
    ports: ['443:8443']
    configs: [template]
    environment:
      VLLM_API_KEY: ${{VLLM_API_KEY}}
configs:
  template:
    content: text
"""
PORTS, KEY = "ports: ['443:8443']", "VLLM_API_KEY: ${VLLM_API_KEY}"


def test_a_backend_may_take_its_api_key_from_the_host():
    assert check_backend(BACKEND.encode(), "backend.yaml") is None


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (SERVER_IMAGE, "vllm:latest", "3: services.model.image: an image needs its digest"),
        (PORTS, "build: '.'", "services.model.build: not allowed: builds an image"),
        (PORTS, "env_file: usr/.env", "services.model.env_file: not allowed"),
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
    ],
)
def test_nothing_else_comes_from_outside_the_file(old, new, reason):
    with pytest.raises(ConfigError, match=re.escape(reason)):
        check_backend(BACKEND.replace(old, new).encode(), "backend.yaml")
