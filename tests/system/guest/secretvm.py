"""A node on a guest that behaves as a SecretVM does, from `compose` to `docker compose up`."""

from support.compose import COMMIT
from support.containers import registry_csv
from system.guest.machine import OUTSIDE
from system.guest.node import ATTEST_PORT, Node
from system.guest.service import CREDENTIAL, WEIGHTS, WEIGHTS_URL
from underseal_sandbox.hardware import Vm, image
from underseal_sandbox.parties.secretvm import SimulatedSecretVm

FOLDER = "/srv/node"
# What an operator might add to the node's variables. llama.cpp would obey the first.
STRAY = {"LLAMA_LOG_FILE": "/tmp/prompts", "SOME_TOKEN": "of-another-service"}
_ENDED = "Compose has ended"
# The quote device, which is only /dev/null here, and the way to the attest server.
_PLATFORM = f"""
mknod /dev/tdx_guest c 1 3
socat TCP-LISTEN:{ATTEST_PORT},fork TCP:{OUTSIDE}:{ATTEST_PORT} &>/dev/null &
"""


def release(site):
    """Generates a node's file, releases it and returns it."""
    service = site.service
    (service.folder / "model.gguf").write_text(WEIGHTS)
    (service.folder / "tdx.csv").write_text(registry_csv(image("tdx")))
    compose = site.compose(f"--platform scrt-tdx --weights model.gguf --weights-url {WEIGHTS_URL}")
    (service.folder / "node.yaml").write_bytes(compose)
    service.publisher(f"release node.yaml --name secretvm --commit {COMMIT} --registry tdx.csv")
    return compose


def attest_server(site, compose):
    vm = Vm(site.service.factory, "tdx", "chip", compose, image=image("tdx"))
    machine = SimulatedSecretVm(vm, site.service.factory, model_url=None, gpu=False)
    return machine.running(None, f"127.0.0.1:{site.ports[ATTEST_PORT]}")


class SecretVmNode(Node):
    flags = ("--trust-operator",)

    def __init__(self, site, compose):
        super().__init__(site)
        certificate, key = self.service.certificate("node-1.example")
        self.variables = STRAY | {
            "UNDERSEAL_TLS_CERTIFICATE": certificate.decode(),
            "UNDERSEAL_TLS_KEY": key.decode(),
            "UNDERSEAL_RELAY_CREDENTIAL": CREDENTIAL,
        }
        lines = "".join(f'{name}="{value}"\n' for name, value in self.variables.items()).encode()
        self.guest.write(FOLDER, {"docker-compose.yaml": compose, ".env": lines, "usr/.env": lines})
        self.guest.write("/etc", {"rc.local": _PLATFORM.encode()})
        self.guest.run("bash -e /etc/rc.local")
        self.up()

    def up(self):
        """Runs Compose in the foreground, as the platform does. Anyone may read what it prints."""
        self.guest.run(f"cd {FOLDER}; (docker compose up || true; echo {_ENDED}) &>>up.log &")

    def public_log(self):
        return self.guest.run(f"cat {FOLDER}/up.log")

    def serving(self):
        assert _ENDED not in self.public_log()
        return super().serving()
