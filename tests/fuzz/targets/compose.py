"""The compose checker, and the part of YAML that it takes."""

import yaml

from fuzz.harness import Target, printable_errors
from support.compose import SERVER_IMAGE, node_compose
from underseal_core.gateway_config import TokenConfig
from underseal_publisher.compose import backend, check
from underseal_publisher.compose.document import Document

target = Target()


def nodes():
    yield node_compose(tokens=TokenConfig())
    yield node_compose(server="ollama", provider="sev-guest")
    yield node_compose(server="vllm", provider="configfs-tsm", gpu=True)


@target.parser(nodes)
@printable_errors()
def node(data):
    check.plan_of(data, "file")


@target.parser(lambda: [b"a:\n  - b: [1, 'c', {d: true}]\n    e: |\n      f\n  - \"g\" # h\ni:\n"])
@printable_errors()
def document(data):
    """Whatever is accepted must mean the same to a whole YAML parser."""
    assert Document(data, "file").root == yaml.safe_load(data)


BACKEND = f"""services:
  model:
    image: {SERVER_IMAGE}
    command: [serve, $$HOME]
    environment:
      VLLM_API_KEY: ${{VLLM_API_KEY}}
configs:
  start:
    content: text
"""


@target.parser(lambda: [BACKEND.encode()])
@printable_errors()
def remote_backend(data):
    backend.check_backend(data, "file")
