"""A generated SecretVM node and compose/relay keep their promises under a real Docker engine."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from system.guest import secretvm
from system.guest.containers import CONFINED
from system.guest.machine import ADDRESS, OUTSIDE, CommandFailed
from system.guest.node import ATTEST_PORT
from system.guest.secretvm import FOLDER

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the images and boots.


@pytest.fixture(scope="module")
def node(site, servers):
    compose = secretvm.release(site)
    servers.enter(secretvm.attest_server(site, compose))
    node = secretvm.SecretVmNode(site, compose)
    site.wait_for_relay()
    node.wait_until_serving()
    yield node
    node.remove()


def test_a_client_that_trusts_the_operator_gets_a_verified_answer(node):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        node.service.client("verify")
    assert "trust_operator" in refusal.value.output
    report = json.loads(node.service.client("verify", "--json", *node.flags))
    assert report["ok"]
    passed = {check["name"] for check in report["nodes"][0]["checks"] if check["ok"]}
    assert passed >= {"hardware", "release", "log", "model"}
    node.assert_answers()


def test_every_root_is_read_only_and_nothing_has_a_capability(site, node):
    for container in (node.gateway, node.model, site.relay):
        assert container.confinement() == CONFINED, container.name
    # This one may have ended, so Docker's record must do.
    fetcher = node.weights.inspect()["HostConfig"]
    assert (fetcher["ReadonlyRootfs"], fetcher["CapDrop"]) == (True, ["ALL"])


def test_no_process_with_prompts_can_dump_its_memory(node):
    for pid in (node.gateway.pid, node.server()):
        assert node.guest.run(f"prlimit --pid {pid} --core --noheadings --output HARD") == "0"


def test_the_model_has_no_route_out(node):
    assert node.gateway.reaches(OUTSIDE, 443)
    assert not node.model.reaches(OUTSIDE, 443)
    assert node.guest.run(f"nsenter --target {node.model.pid} --net ip route show default") == ""


def test_the_model_cannot_reach_its_own_vm(node):
    interfaces = json.loads(node.guest.run("ip -json -4 address show scope global"))
    addresses = [
        each["local"] for interface in interfaces for each in interface.get("addr_info", [])
    ]
    assert node.gateway.reaches(ADDRESS, ATTEST_PORT)  # It listens on every address.
    assert [each for each in filter(None, addresses) if node.model.reaches(each, ATTEST_PORT)] == []


def test_the_models_lookups_never_leave(node):
    lookup = "import socket; socket.getaddrinfo('{}.example', 443)"
    node.guest.run(f'docker exec {node.gateway.name} python3.11 -Ic "{lookup.format("gateway")}"')
    with pytest.raises(CommandFailed, match="gaierror"):
        node.guest.run(f'docker exec {node.model.name} python3.11 -Ic "{lookup.format("model")}"')
    queries = node.guest.run("cat /run/dns.log")
    assert "gateway.example" in queries
    assert "model.example" not in queries


@pytest.mark.parametrize("path", ["/weights/model.gguf", "/weights/adapter.gguf"])
def test_the_model_cannot_write_the_weights(node, path):
    with pytest.raises(CommandFailed, match="Read-only file system"):
        node.guest.run(f"docker exec {node.model.name} /bin/sh -c 'echo >>{path}'")


def test_nothing_that_the_model_prints_is_kept_or_shown(node):
    node.assert_answers("A-private-matter")
    assert "serving" in node.public_log()  # The gateway's events do show there.
    assert "A-private-matter" not in node.public_log()
    assert node.guest.run("grep -rl A-private-matter /var/lib/docker/containers || true") == ""


def test_the_model_server_gets_none_of_the_operators_variables(node):
    def environment(pid):
        return node.guest.run(f"cat /proc/{pid}/environ")

    key = node.variables["UNDERSEAL_TLS_KEY"]
    assert key in environment(node.gateway.pid)
    given = node.model.inspect()["Config"]["Env"]
    assert {f"{name}={value}" for name, value in secretvm.STRAY.items()} <= set(given)
    seen = environment(node.server())
    assert [name for name, value in node.variables.items() if value in seen] == []


@pytest.mark.parametrize("signal", ["KILL", "TERM"])  # After TERM it exits with 0, as vLLM may.
def test_a_dead_model_server_comes_back(node, signal):
    node.replace_server(signal)
    node.assert_answers()


def test_the_relay_comes_back_from_a_crash_after_a_reload(site, node):
    site.relay.guest.run("cd /srv/relay && docker compose kill -s HUP relay")
    site.relay.crash()
    site.wait_for_relay()
    node.assert_answers()


def test_weights_changed_on_disk_are_not_served_after_a_reset(node):
    service = node.service
    (weights,) = node.guest.run("ls /var/lib/docker/volumes/*/_data/model.gguf").split()
    node.guest.run(f"echo GGUF as changed >{weights}")
    service.weights_asked.clear()
    service.weights_withheld.set()
    try:
        node.guest.reset()
        node.up()
        node.guest.wait("the check of the weights", service.weights_asked.is_set)
        assert node.server() is None
    finally:
        service.weights_withheld.clear()
    node.wait_until_serving()
    node.assert_answers()


def test_a_stop_lets_an_answer_finish(node):
    """It leaves the node stopped, so it comes last."""
    guest, scratch = node.guest, f"/proc/{node.server()}/root/tmp"
    guest.run(f"touch {scratch}/hold")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(node.assert_answers)
        guest.wait("the prompt", lambda: answer.done() or guest.succeeds(f"ls {scratch}/holding"))
        stop = pool.submit(guest.run, f"cd {FOLDER} && docker compose stop")
        guest.wait("the drain", lambda: "draining" in guest.run(f"docker logs {node.gateway.name}"))
        guest.run(f"rm {scratch}/hold")
        answer.result()
        stop.result()
    gateway = node.gateway.inspect()
    assert gateway["State"]["ExitCode"] == 0
    assert gateway["Config"]["StopTimeout"] > 25  # The longest that the gateway drains.
