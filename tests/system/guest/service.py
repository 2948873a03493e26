"""All of a service but its node: the publisher, the vendors, the weights' host, relay and client.

The relay runs from compose/relay in a guest of its own. The rest runs on this machine.
"""

import asyncio
import os
import ssl
import subprocess
import sys
import tempfile
import threading
import tomllib

import msgspec
import tomli_w
import trustme
from aiohttp import web
from msgspec.structs import replace

from support.data import ROOT
from system.guest.containers import Container
from system.guest.machine import PATIENCE
from underseal_sandbox.hardware import Factory, Vm, vendors

WEIGHTS = "GGUF as published"
WEIGHTS_URL = "https://weights.example/model.gguf"
CREDENTIAL = "the-credential-of-the-relay"


class Service:
    def __init__(self, folder, servers):
        self.folder = folder
        self.factory, self.authority = Factory.generate(), trustme.CA()
        self.authority.cert_pem.write_to_path(folder / "ca.crt")
        self.weights_asked, self.weights_withheld = threading.Event(), threading.Event()
        self._vendors = vendors.handler(self.factory)
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        names = ("log.example", "vendors.example", "weights.example")
        self.authority.issue_cert(*names).configure_cert(tls)
        self.port = servers.serve(self._handle, tls)  # For a node's port 443 outside.

    async def _handle(self, request):
        if request.host == "log.example":
            return web.FileResponse(self.folder / "log" / request.path[1:])
        if request.host == "weights.example":
            self.weights_asked.set()
            while self.weights_withheld.is_set():
                await asyncio.sleep(0.1)
            return web.Response(text=WEIGHTS)
        return await self._vendors(request)

    def certificate(self, name):
        """A certificate and its key, as PEM."""
        issued = self.authority.issue_cert(name)
        return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()

    def start_log(self, relay_port):
        machine = Vm(self.factory, "tdx", "chip", b"").hardware_id
        self.publisher(
            "init --origin log.example --log-url https://log.example"
            f" --relay https://127.0.0.1:{relay_port} --node node-1={machine}"
        )
        path = self.folder / "service.toml"
        roots = replace(self.factory.roots, untrusted=("operator",))  # As on real hardware.
        simulated = {"simulated": msgspec.to_builtins(roots)}
        path.write_text(tomli_w.dumps(tomllib.loads(path.read_text()) | simulated))

    def start_relay(self, guest, image, front_image):
        """Follows the relay operator's guide, with the files as they are shipped."""
        stack = ROOT / "compose" / "relay"
        certificate, key = self.certificate("127.0.0.1")
        shipped = "compose.yaml", "haproxy.cfg", "openssl.cnf", "config/relay.toml"
        files = {name: (stack / name).read_bytes() for name in shipped}
        files |= {
            ".env": f"RELAY_IMAGE={image}\nHAPROXY_IMAGE={front_image}\n".encode(),
            "config/relay.crt": certificate,
            "config/relay.key": key,
            "config/credential": CREDENTIAL.encode(),
            "config/gateways.crt": self.authority.cert_pem.bytes(),
        }
        guest.write("/srv/relay", files)
        guest.run("cd /srv/relay && docker compose up -d --quiet-pull")
        return Container(guest, "underseal-relay", "relay")

    def publisher(self, words):
        command = [sys.executable, "-m", "underseal_publisher", *words.split()]
        return subprocess.check_output(command, cwd=self.folder)

    def client(self, *words):
        """Runs `underseal` as a new user, whom no earlier failure holds back."""
        with tempfile.TemporaryDirectory() as state:
            settings = {"SSL_CERT_FILE": "ca.crt", "UNDERSEAL_STATE_DIR": state}
            return subprocess.check_output(
                [sys.executable, "-m", "underseal", *words, "--service=service.toml"],
                cwd=self.folder,
                env=os.environ | settings,
                text=True,
                timeout=PATIENCE,
            ).strip()
