"""What nodes in a guest share on every platform: their images, their containers and a relay."""

from pathlib import Path

from system.guest import layers
from system.guest.containers import Container
from system.guest.machine import ADDRESS, BUSYBOX, archive
from system.guest.service import WEIGHTS, Service

ATTEST_PORT, AGENT_PORT = 29343, 7001  # Where a guest finds the stand-ins for its platform.
SERVER = "/app/llama-server"  # As in llama.cpp's own image.


class Site:
    """A service with its relay running, and a guest that takes one node after another.

    `ports` maps each stand-in's port to ours, at which nothing listens yet.
    """

    def __init__(self, servers, registry, boot, images, folders):
        self.service = service = Service(folders.mktemp("publisher"), servers)
        self.ports = {port: servers.reserve() for port in (ATTEST_PORT, AGENT_PORT)}
        self.guest = boot("node", {443: service.port, **self.ports})
        relay_guest = boot("relay", {443: self.guest.port})
        service.start_log(relay_guest.port)
        self._images = _derive(service, registry, images / "gateway", folders.mktemp("bytecode"))
        relay_images = registry.add(images / "relay"), registry.unpacked("haproxy")
        self.relay = service.start_relay(relay_guest, *relay_images)

    def compose(self, options):
        """Generates a node's file."""
        return self.service.publisher(
            "compose --server llama.cpp --model stand-in --service service.toml"
            f" --gateway-image {self._images[0]} --server-image {self._images[1]} {options}"
        )

    def wait_for_relay(self):
        healthy = "curl --fail --max-time 20 http://127.0.0.1:9464/healthz"
        self.relay.guest.wait("the relay", lambda: self.relay.guest.succeeds(healthy))


def _derive(service, registry, gateway, scratch):
    """The names of the gateway's image on simulated hardware, and of a model server's."""
    bytecode = layers.bytecode(gateway, scratch)
    simulation = layers.simulation(service.factory, service.authority)
    server = (
        {name: data for name, data in bytecode.items() if name.startswith("usr/lib/")}
        | {
            "tmp/": b"",  # After a restart, a tmpfs has the mode of the folder under it.
            SERVER[1:]: Path(__file__).with_name("llama_server.py").read_bytes(),
            **dict.fromkeys(("bin/sh", "usr/bin/env", "usr/bin/sleep"), BUSYBOX.read_bytes()),
        }
    )
    return (
        registry.derive("underseal-gateway", gateway, archive(bytecode | simulation)),
        registry.derive("llama.cpp", gateway, archive(server), Entrypoint=[SERVER]),
    )


class Node:
    flags = ()  # What a client must pass to accept it.

    def __init__(self, site):
        self.guest, self.service = site.guest, site.service
        self.gateway, self.weights, self.model = (
            Container(self.guest, "underseal", name) for name in ("gateway", "weights-1", "model-1")
        )

    def server(self):
        """The guest's id for the model server's process, if one runs."""
        found = self.guest.run(f"pgrep --full '^/usr/bin/python3.11 -IB {SERVER}' || true")
        return int(found) if found else None

    def serving(self):
        listens = "socat -u /dev/null TCP:127.0.0.1:8080"
        return (pid := self.server()) and self.guest.succeeds(
            f"nsenter --target {pid} --net {listens}\n"
            f"curl --fail --insecure --max-time 20 https://{ADDRESS}/healthz"
        )

    def wait_until_serving(self):
        self.guest.wait("the model server and the gateway", self.serving)

    def replace_server(self, signal):
        """Ends the model server, and waits until another serves."""
        self.guest.run(f"kill -{signal} {(dead := self.server())}")

        def replaced():
            assert self.model.inspect()["State"]["Status"] != "exited", "Docker has given up"
            return self.server() not in (None, dead)

        self.guest.wait("a new model server", replaced)
        self.wait_until_serving()

    def assert_answers(self, prompt="Hello"):
        assert self.service.client("chat", prompt, *self.flags) == f"{WEIGHTS}: {prompt}"

    def remove(self):
        """Leaves only the images, for the guest's next node."""
        self.guest.run("docker compose --project-name underseal down --volumes --timeout 0")
