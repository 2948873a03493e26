"""Runs the images that `make images` built, with buildah in place of a Docker engine."""

import json
import subprocess
import sys

from support.data import ROOT

sys.path.append(str(ROOT))  # The build scripts are not installed.

from images import build, inputs, lock

__all__ = ["Container", "in_namespaces", "inputs", "lock", "registry_csv"]

# Mount points that a container runtime adds.
RUNTIME_FILES = {"etc/hostname", "etc/hosts", "etc/resolv.conf", "run/.containerenv"}


class Container:
    def __init__(self, dist, name, storage):
        layout = dist / "images" / name
        self.reference = f"registry.example/underseal-{name}@{build.digest(layout)}"
        self._buildah = build.buildah(storage)
        self._name = self._ask("from", "--quiet", f"dir:{layout}")
        self.root = storage / self._ask("mount", self._name)
        self.config = json.loads(self._ask("inspect", self._name))["OCIv1"]["config"]

    def _ask(self, *words):
        return subprocess.check_output([*self._buildah, *words], text=True).strip()

    def command(self, words, volumes=(), *, user=None, environment=None, program=None):
        return [
            *(*self._buildah, "run", "--isolation=chroot", "--cap-drop=ALL"),
            f"--user={user or self.config['User']}",
            *(f"--volume={volume}" for volume in volumes),
            *(f"--env={name}={value}" for name, value in (environment or {}).items()),
            *(self._name, "--", *([program] if program else self.config["Entrypoint"]), *words),
        ]

    def files(self):
        paths = (path for path in self.root.rglob("*") if path.is_symlink() or path.is_file())
        return {str(path.relative_to(self.root)): path.lstat() for path in paths}

    def written(self):
        """What a read-only root would have refused. Every file of an image dates from 1970."""
        return [
            name for name, s in self.files().items() if s.st_mtime and name not in RUNTIME_FILES
        ]


def in_namespaces(*command):
    """With no network but its own, and no process that outlives it."""
    return ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", *command]


def registry_csv(row):
    fields = row.__struct_fields__
    return f"{','.join(fields)}\n{','.join(getattr(row, field) for field in fields)}\n"
