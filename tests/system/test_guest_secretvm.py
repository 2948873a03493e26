"""A generated SecretVM node and compose/relay keep their promises under a real Docker engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from system.guest import secretvm
from system.guest.containers import CONFINED
from system.guest.machine import ADDRESS, OUTSIDE, CommandFailed
from system.guest.secretvm import ATTEST_PORT, FOLDER
from system.guest.service import WEIGHTS, Service
from underseal_sandbox.ports import reserved

pytestmark = pytest.mark.timeout(1800)  # The first test also builds the images and boots.


@pytest.fixture(scope="module")
def service(servers, tmp_path_factory):
    return Service(tmp_path_factory.mktemp("publisher"), servers)


@pytest.fixture(scope="module")
def deployed(service, servers, registry, images, boot, tmp_path_factory):
    with reserved() as attest_port:
        node_guest = boot("node", {443: service.port, ATTEST_PORT: attest_port})
        relay_guest = boot("relay", {443: node_guest.port})
        service.start_log(relay_guest.port)
        scratch = tmp_path_factory.mktemp("bytecode")
        compose = secretvm.release(service, registry, images / "gateway", scratch)
        servers.enter(secretvm.attest_server(service, compose, attest_port))
    node = secretvm.Node(node_guest, service, compose)
    relay = service.start_relay(relay_guest, registry.add(images / "relay"))
    wait_for_relay(relay)
    node.wait_until_serving()
    return node, relay


@pytest.fixture
def node(deployed):
    return deployed[0]


@pytest.fixture
def relay(deployed):
    return deployed[1]


def wait_for_relay(relay):
    healthy = "curl --fail --max-time 20 http://127.0.0.1:9464/healthz"
    relay.guest.wait("the relay", lambda: relay.guest.succeeds(healthy))


def assert_answers(service, prompt="Hello"):
    assert service.client("chat", prompt) == f"{WEIGHTS}: {prompt}"


def test_a_client_verifies_the_node_and_gets_an_answer(service, node):
    report = json.loads(service.client("verify", "--json"))
    assert report["ok"]
    passed = {check["name"] for check in report["nodes"][0]["checks"] if check["ok"]}
    assert passed >= {"hardware", "release", "log", "model"}
    assert_answers(service)


def test_every_root_is_read_only_and_nothing_has_a_capability(node, relay):
    for container in (node.gateway, node.model, relay):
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


def test_nothing_that_the_model_prints_is_kept_or_shown(service, node):
    assert_answers(service, "A-private-matter")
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
def test_a_dead_model_server_comes_back(service, node, signal):
    node.guest.run(f"kill -{signal} {(dead := node.server())}")

    def replaced():
        assert node.model.inspect()["State"]["Status"] != "exited", "Docker has given up"
        return node.server() not in (None, dead)

    node.guest.wait("a new model server", replaced)
    node.wait_until_serving()
    assert_answers(service)


def test_the_relay_comes_back_from_a_crash_after_a_reload(service, relay):
    relay.guest.run("cd /srv/relay && docker compose kill -s HUP relay")
    relay.crash()
    wait_for_relay(relay)
    assert_answers(service)


def test_weights_changed_on_disk_are_not_served_after_a_reset(service, node):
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
    assert_answers(service)


def test_a_stop_lets_an_answer_finish(service, node):
    """It leaves the node stopped, so it comes last."""
    guest, scratch = node.guest, f"/proc/{node.server()}/root/tmp"
    guest.run(f"touch {scratch}/hold")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(assert_answers, service)
        guest.wait("the prompt", lambda: answer.done() or guest.succeeds(f"ls {scratch}/holding"))
        stop = pool.submit(guest.run, f"cd {FOLDER} && docker compose stop")
        guest.wait("the drain", lambda: "draining" in guest.run(f"docker logs {node.gateway.name}"))
        guest.run(f"rm {scratch}/hold")
        answer.result()
        stop.result()
    gateway = node.gateway.inspect()
    assert gateway["State"]["ExitCode"] == 0
    assert gateway["Config"]["StopTimeout"] > 25  # The longest that the gateway drains.
