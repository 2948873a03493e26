"""A registry from which guests pull images, and a way to add a layer to one."""

import hashlib
import json
import subprocess

from aiohttp import web

from system.guest.machine import PARTS

PORT = 5000
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_CONFIG = "application/vnd.oci.image.config.v1+json"
_LAYER = "application/vnd.oci.image.layer.v1.tar"


class Registry:
    """Serves pulls by digest, and nothing else. An image is a folder as `make images` writes."""

    def __init__(self, folder):
        self._folder = folder
        self._blobs = {}

    def add(self, image):
        """Returns the name by which to pull an image, unchanged."""
        self._blobs |= {f"sha256:{path.name}": path for path in image.iterdir()}
        return self._name(image.name, (image / "manifest.json").read_bytes())

    def derive(self, name, base, layer, **settings):
        """Returns the name of `base`, if there is one, with a tar file on top and new settings."""
        layers, old_settings = [], {}
        if base:
            self.add(base)
            manifest = json.loads((base / "manifest.json").read_bytes())
            layers = manifest["layers"]
            old_settings = self._read(manifest["config"])["config"]
        layers.append(self._store(layer, _LAYER))
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": old_settings | settings,
            # No layer is compressed, so its digest is also that of its content.
            "rootfs": {"type": "layers", "diff_ids": [each["digest"] for each in layers]},
        }
        stored = self._store(json.dumps(config).encode(), _CONFIG)
        manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": stored, "layers": layers}
        return self._name(name, json.dumps(manifest).encode())

    def unpacked(self, name):
        """Returns the name of an image that holds Debian's build of a program, and no command."""
        layer = subprocess.check_output(["tar", "-cC", PARTS / name, "."])
        return self.derive(name, None, layer, Env=["PATH=/usr/bin:/usr/sbin"])

    async def handle(self, request):
        if request.path == "/v2/":
            return web.Response()
        *_, kind, digest = request.path.split("/")
        if digest not in self._blobs:
            return web.Response(status=404)
        headers = {"Content-Type": _MANIFEST} if kind == "manifests" else {}
        return web.FileResponse(self._blobs[digest], headers=headers)

    def _name(self, name, manifest):
        return f"registry.example:{PORT}/{name}@{self._store(manifest, _MANIFEST)['digest']}"

    def _read(self, descriptor):
        return json.loads(self._blobs[descriptor["digest"]].read_bytes())

    def _store(self, data, media_type):
        path = self._folder / hashlib.sha256(data).hexdigest()
        path.write_bytes(data)
        self._blobs[digest := f"sha256:{path.name}"] = path
        return {"mediaType": media_type, "digest": digest, "size": len(data)}
