"""The digest of a local copy of a model's weights, as the gateway's fetch step will check it."""

import hashlib
import os
from pathlib import Path

from underseal_core.errors import ConfigError
from underseal_core.manifest import Server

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
            return hashlib.sha256(os.fsencode(listing)).hexdigest(), listing
        if server != "vllm" and path.is_file():
            with path.open("rb") as file:
                if file.read(4).startswith(b"GGUF" if server == "llama.cpp" else b"{"):
                    return _sha256(path), None
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    raise ConfigError(f"{path}: for {server}, --weights must be {_WHAT[server]}")


def _listing(folder: Path) -> str:
    """Hidden files are the bookkeeping of Git and of model hubs, which servers do not read."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if not path.is_dir())
    names = [path.as_posix() for path in paths if not any(p.startswith(".") for p in path.parts)]
    return "".join(f"{_sha256(folder / name)}  {name}\n" for name in sorted(names))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
