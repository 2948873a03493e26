"""A node on a guest that behaves as a SecretVM does, from `compose` to `docker compose up`."""

from pathlib import Path

from support.compose import COMMIT
from support.containers import registry_csv
from system.guest import layers
from system.guest.containers import Container
from system.guest.machine import ADDRESS, BUSYBOX, OUTSIDE, archive
from system.guest.service import CREDENTIAL, WEIGHTS, WEIGHTS_URL
from underseal_sandbox.hardware import Vm, image
from underseal_sandbox.parties.secretvm import SimulatedSecretVm

ATTEST_PORT = 29343
FOLDER = "/srv/node"
SERVER = "/app/llama-server"  # As in llama.cpp's own image.
# What an operator might add to the node's variables. llama.cpp would obey the first.
STRAY = {"LLAMA_LOG_FILE": "/tmp/prompts", "SOME_TOKEN": "of-another-service"}
_ENDED = "Compose has ended"
# The quote device, which is only /dev/null here, and the way to the attest server.
_PLATFORM = f"""
mknod /dev/tdx_guest c 1 3
socat TCP-LISTEN:{ATTEST_PORT},fork TCP:{OUTSIDE}:{ATTEST_PORT} &>/dev/null &
"""


def release(service, registry, gateway, scratch):
    """Generates a node's file around the image `gateway`, releases it and returns it."""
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
    ours = registry.derive("underseal-gateway", gateway, archive(bytecode | simulation))
    theirs = registry.derive("llama.cpp", gateway, archive(server), Entrypoint=[SERVER])
    (service.folder / "model.gguf").write_text(WEIGHTS)
    (service.folder / "tdx.csv").write_text(registry_csv(image("tdx")))
    compose = service.publisher(
        "compose --platform scrt-tdx --server llama.cpp --model stand-in --service service.toml"
        f" --weights model.gguf --weights-url {WEIGHTS_URL}"
        f" --gateway-image {ours} --server-image {theirs}"
    )
    (service.folder / "node.yaml").write_bytes(compose)
    service.publisher(f"release node.yaml --name v1 --commit {COMMIT} --registry tdx.csv")
    return compose


def attest_server(service, compose, port):
    vm = Vm(service.factory, "tdx", "chip", compose, image=image("tdx"))
    machine = SimulatedSecretVm(vm, service.factory, model_url=None, gpu=False)
    return machine.running(None, f"127.0.0.1:{port}")


class Node:
    def __init__(self, guest, service, compose):
        self.guest = guest
        self.gateway, self.weights, self.model = (
            Container(guest, "underseal", name) for name in ("gateway", "weights-1", "model-1")
        )
        certificate, key = service.certificate("node-1.example")
        self.variables = STRAY | {
            "UNDERSEAL_TLS_CERTIFICATE": certificate.decode(),
            "UNDERSEAL_TLS_KEY": key.decode(),
            "UNDERSEAL_RELAY_CREDENTIAL": CREDENTIAL,
        }
        lines = "".join(f'{name}="{value}"\n' for name, value in self.variables.items()).encode()
        guest.write(FOLDER, {"docker-compose.yaml": compose, ".env": lines, "usr/.env": lines})
        guest.write("/etc", {"rc.local": _PLATFORM.encode()})
        guest.run("bash -e /etc/rc.local")
        self.up()

    def up(self):
        """Runs Compose in the foreground, as the platform does. Anyone may read what it prints."""
        self.guest.run(f"cd {FOLDER}; (docker compose up || true; echo {_ENDED}) &>>up.log &")

    def public_log(self):
        return self.guest.run(f"cat {FOLDER}/up.log")

    def server(self):
        """The guest's id for the model server's process, if one runs."""
        found = self.guest.run(f"pgrep --full '^/usr/bin/python3.11 -IB {SERVER}' || true")
        return int(found) if found else None

    def wait_until_serving(self):
        def serving():
            assert _ENDED not in self.public_log()
            listens = "socat -u /dev/null TCP:127.0.0.1:8080"
            return (pid := self.server()) and self.guest.succeeds(
                f"nsenter --target {pid} --net {listens}\n"
                f"curl --fail --insecure --max-time 20 https://{ADDRESS}/healthz"
            )

        self.guest.wait("the model server and the gateway", serving)
