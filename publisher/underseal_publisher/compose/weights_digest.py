"""The digest of a local copy of a model's weights, as the gateway's fetch step will check it."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from underseal_core.errors import ConfigError
from underseal_core.protocol.manifest import Server
from underseal_core.schema import digest

_WHAT = {
    "llama.cpp": "the GGUF file",
    "vllm": "the model's folder",
    "ollama": "the model's manifest, a file under models/manifests/",
}


def weights_digest(server: Server, path: Path) -> tuple[str, str | None]:
    """Returns weights_sha256 and, for vLLM, the listing that it is the digest of."""
    try:
        path.stat()  # Names a missing file as that, and not as one of the wrong kind.
        if server == "vllm" and path.is_dir() and (listing := _listing(path)):
            return digest(os.fsencode(listing)), listing
        if server != "vllm" and path.is_file():
            with path.open("rb") as file:
                if file.read(4).startswith(b"GGUF" if server == "llama.cpp" else b"{"):
                    return _sha256(path), None
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    raise ConfigError(f"{path}: for {server}, --weights must be {_WHAT[server]}")


def _listing(folder: Path) -> str:
    """Lists each file with its digest, but no hidden one: those belong to Git or a model hub."""
    names = sorted(path.relative_to(folder).as_posix() for path in _files(folder))
    return "".join(f"{_sha256(folder / name)}  {name}\n" for name in names)


def _files(folder: Path) -> Iterator[Path]:
    """Walks a folder. `rglob` would pass over a linked or unreadable one in silence."""
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _files(path) if path.is_dir() else [path]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
