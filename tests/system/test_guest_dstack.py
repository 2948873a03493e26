"""A generated dstack node keeps its promises under a real Docker engine, on real dm-verity."""

import json

import pytest

from system.guest.containers import CONFINED
from system.guest.dstack import SOCKET, USER_CONFIG, VOLUMES, DstackNode
from system.guest.machine import CommandFailed
from system.guest.service import WEIGHTS

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the images and boots.


@pytest.fixture(scope="module")
def deployed(site, servers):
    node = DstackNode(site)
    app_compose = node.compose(root := node.pack(WEIGHTS))
    node.release(app_compose)
    servers.enter(node.agent(app_compose))
    node.up(app_compose)
    site.wait_for_relay()
    node.wait_until_serving()
    yield node, root
    node.remove()


@pytest.fixture
def node(deployed):
    return deployed[0]


def test_a_client_that_trusts_no_operator_gets_a_verified_answer(node):
    report = json.loads(node.service.client("verify", "--json"))
    assert report["ok"]
    assert "operator" not in [each["party"] for each in report["trusted"]]
    node.assert_answers()


def test_only_the_gateway_has_the_socket_and_the_user_config(deployed):
    node, root = deployed

    def mounts(container):
        return {each["Source"]: each["RW"] for each in container.inspect()["Mounts"]}

    assert mounts(node.gateway) == {SOCKET: False, USER_CONFIG: False}
    assert mounts(node.model) == mounts(node.weights) == {f"/run/weights-{root}": False}
    assert node.gateway.confinement() == node.model.confinement() == CONFINED


def test_a_dead_model_server_comes_back(node):
    node.replace_server("TERM")
    node.assert_answers()


def test_a_block_changed_after_the_check_is_a_read_error(deployed):
    node, root = deployed
    forget = "sync; echo 1 >/proc/sys/vm/drop_caches"
    read = f"{forget}; cat /proc/{node.model.pid}/root/weights/model.gguf"
    assert node.guest.run(read) == WEIGHTS
    node.guest.run(
        f"cd {VOLUMES}/{root}\n"
        f"offset=$(grep -abo '{WEIGHTS}' weights.fs | cut -d: -f1)\n"
        "printf X | dd of=weights.fs bs=1 seek=$offset conv=notrunc"
    )
    with pytest.raises(CommandFailed, match="Input/output error"):
        node.guest.run(read)


def test_a_volume_of_other_weights_starts_nothing(node):
    """It removes the node that served, so it comes last."""
    node.remove()
    with pytest.raises(CommandFailed, match=r"weights-1.* didn't complete successfully"):
        node.up(node.compose(node.pack("GGUF as changed")))
    assert "SHA-256" in node.guest.run(f"docker logs {node.weights.name}")
    for container in (node.model, node.gateway):
        assert container.inspect()["State"]["Status"] == "created"
