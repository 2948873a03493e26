"""The publisher's readers of dstack's files."""

import json

from fuzz.harness import Target, printable_errors
from support.compose import dstack_row, node_compose, read
from support.dstack_image import REGISTERS, image_files, listed
from underseal_core.node_file.dstack import app_compose, registry
from underseal_publisher.compose import dstack_image as os_image

target = Target()
HASH, FILES = image_files()


def documents():
    yield node_compose(provider="dstack")
    yield node_compose(provider="dstack", server="vllm", gpu=True)


@target.parser(documents)
@printable_errors()
def document(data):
    """Whatever can be rewritten is then released, and means the same."""
    written = app_compose.rewrite(data, "file")
    app_compose.read(written, "file")
    assert meaning(written) == meaning(data)


def meaning(data):
    root = json.loads(data)
    return root, read(f"{root.pop('docker_compose_file')}\n".encode())


@target.parser(lambda: [registry.dump([dstack_row()])])
@printable_errors()
def rows(data):
    registry.parse(data, "file")


def with_file(name, data):
    os_image_hash, files = listed(FILES | {name: data})
    return os_image.checked(os_image_hash, files.__getitem__)


@target.parser(lambda: [FILES[os_image.METADATA]])
@printable_errors()
def metadata(data):
    with_file(os_image.METADATA, data)


@target.parser(lambda: [FILES[os_image.MEASUREMENT]])
@printable_errors()
def measurement(data):
    with_file(os_image.MEASUREMENT, data)


@target.parser(lambda: [json.dumps(REGISTERS).encode()])
@printable_errors()
def registers(data):
    os_image.checked(HASH, FILES.__getitem__).row("shape", data, "file")
