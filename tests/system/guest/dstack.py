"""A node on a guest that behaves as a dstack VM does, from its volume to `docker compose up`."""

import json

import tomli_w

from support.compose import COMMIT
from support.pages import blocks
from system.guest.machine import OUTSIDE
from system.guest.node import AGENT_PORT, Node
from system.guest.service import CREDENTIAL, WEIGHTS
from underseal_core.node_file.dstack import registry
from underseal_net import server
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image
from underseal_sandbox.parties.dstack import SimulatedAgent

SOCKET, USER_CONFIG = "/var/run/dstack.sock", "/dstack/.host-shared/.user-config"
VOLUMES = "/srv/volumes"
# Longer than the blocks that squashfs keeps for itself, so that a read reaches the disk.
_PADDING = "\n" * (512 << 10)
# What dstack's app-compose.sh runs.
_UP = """
cd /dstack
docker compose -f docker-compose.yaml up --remove-orphans -d --build
docker image prune -af
docker volume prune -f
"""


class DstackNode(Node):
    def __init__(self, site):
        super().__init__(site)
        self._site = site
        certificate, key = self.service.certificate("node-1.example")
        settings = {
            "version": 1,
            "tls_certificate": certificate.decode(),
            "tls_key": key.decode(),
            "relay_credential": CREDENTIAL,
        }
        self.guest.write("/", {USER_CONFIG[1:]: tomli_w.dumps(settings).encode()})
        self.guest.run(
            "modprobe -a loop squashfs dm-verity\n"
            f"socat UNIX-LISTEN:{SOCKET},fork,mode=777 TCP:{OUTSIDE}:{AGENT_PORT} &>/dev/null &"
        )
        (self.service.folder / "padded.gguf").write_text(WEIGHTS + _PADDING)

    def pack(self, weights):
        """Makes a volume as the operator's guide does, short of dstack's tool. Returns its root."""
        (guide,) = (block.text for block in blocks() if block.text.startswith("mkdir weights"))
        self.guest.write(f"{VOLUMES}/new", {"smol.gguf": (weights + _PADDING).encode()})
        return self.guest.run(
            f'cd {VOLUMES}/new; awk() {{ busybox awk "$@"; }}\n'
            f"{{ {guide.partition('dstack verity')[0]} }} >/dev/null\n"
            "mv ../new ../$VERITY_ROOT; echo $VERITY_ROOT"
        )

    def compose(self, root):
        """The `app-compose.json` that expects the published weights on the volume `root`."""
        options = f"--platform dstack-tdx --weights padded.gguf --verity-root {root}"
        return self._site.compose(options)

    def release(self, app_compose):
        (self.service.folder / "app-compose.json").write_bytes(app_compose)
        (self.service.folder / "dstack.json").write_bytes(registry.dump([dstack_image()]))
        self.service.publisher(
            f"release app-compose.json --name dstack --commit {COMMIT} --registry dstack.json"
        )

    def agent(self, app_compose):
        """The server behind the guest's socket."""
        events = boot_events(app_compose, gpu=False)
        agent = SimulatedAgent(DstackVm(self.service.factory, "chip", events, dstack_image()))
        return server.serve(agent.handle, f"127.0.0.1:{self._site.ports[AGENT_PORT]}", drain_time=0)

    def up(self, app_compose):
        """Mounts the document's volumes and starts its containers."""
        document = json.loads(app_compose)
        text = document["docker_compose_file"] + "\n"
        self.guest.write("/dstack", {"docker-compose.yaml": text.encode()})
        for volume in document["verity_volumes"]:
            root, target = volume["verity_root"], volume["target"]
            self.guest.run(
                f"cd {VOLUMES}/{root}\n"
                f"veritysetup open weights.fs {root} weights.hash {root}\n"
                f"mount --mkdir --read-only --types squashfs /dev/mapper/{root} {target}"
            )
        self.guest.run(_UP)
