"""The compose checker, and the part of YAML that it takes."""

import yaml

from fuzz.harness import Target, printable_errors
from support.compose import backend_compose, node_compose, plan_with_backend
from underseal_core.node_file import check
from underseal_core.node_file.common.yaml_source import Document
from underseal_core.node_file.secretvm import backend
from underseal_core.protocol.gateway_config import TokenConfig

target = Target()


def nodes():
    yield node_compose(tokens=TokenConfig())
    yield node_compose(server="ollama", provider="sev-guest")
    yield node_compose(server="vllm", provider="configfs-tsm", gpu=True)


@target.parser(nodes)
@printable_errors()
def node(data):
    check.releasable(data, "file")


@target.parser(lambda: [b"a:\n  - b: [1, 'c', {d: true}]\n    e: |\n      f\n  - \"g\" # h\ni:\n"])
@printable_errors()
def document(data):
    """Whatever is accepted must have the same shape and text to a whole YAML parser."""
    assert agrees(Document(data, "file").root, yaml.load(data, yaml.BaseLoader))


def agrees(ours, theirs):
    """`theirs` has only text, since PyYAML's other types are those of YAML 1.1."""
    if isinstance(ours, dict):
        return list(ours) == list(theirs) and agrees([*ours.values()], [*theirs.values()])
    if isinstance(ours, list):
        return len(ours) == len(theirs) and all(map(agrees, ours, theirs))
    if ours is None:
        return theirs.lower() in ("", "~", "null")
    return ours == theirs if isinstance(ours, str) else str(ours).lower() == theirs.lower()


@target.parser(lambda: map(backend_compose, ("llama.cpp", "vllm", "ollama")))
@printable_errors()
def remote_backend(data):
    server = "vllm" if b"vllm" in data else "ollama" if b"ollama" in data else "llama.cpp"
    backend.check_backend(data, "file", plan_with_backend(data, server))
