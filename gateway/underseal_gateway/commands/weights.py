"""Checks a local model's weights, fetching them if need be, before its server may start.

The measured compose file holds one digest per model. It is the SHA-256 of
- llama.cpp: the GGUF file, and for a vision model another for its projector;
- vLLM: a listing, as `sha256sum` prints it, of every file in the model's folder;
- Ollama: the model's manifest, which lists its blobs. `/api/tags` shows the same digest.
"""

import hashlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable
from http.client import HTTPException
from pathlib import Path
from typing import Annotated, Any, BinaryIO
from urllib import request
from urllib.error import HTTPError
from urllib.parse import quote

import msgspec

from underseal_core.errors import ConfigError, NetworkError, StateError, TooLarge, VerificationError
from underseal_core.protocol.manifest import Server
from underseal_core.schema import form, from_json
from underseal_core.urls import require_https

PARTIAL = ".partial"
CHECKED = ".checked-"  # With the id of the boot. The compose file has the server wait for it.
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
MAX_MANIFEST = 1 << 20
PAUSES = (1, 2, 4, 8, 16, 32)  # Seconds between attempts that bring nothing new.


class File(msgspec.Struct, frozen=True):
    path: str
    url: str
    sha256: str
    limit: int | None = None


class _Blob(msgspec.Struct):
    digest: Annotated[str, form("sha256:[0-9a-f]{64}", "sha256: and 64 hex digits")]
    size: int


class _OllamaManifest(msgspec.Struct):
    config: _Blob
    layers: list[_Blob]


def fetch_weights(
    server: Server,
    url: str,
    sha256: str,
    into: Path,
    name: str = "",
    files: str = "",
    mark_boot: bool = False,
    projector: tuple[str, str] = ("", ""),
) -> None:
    """Fetches a model's weights, and succeeds only if the folder then holds exactly them.

    `projector` is the address and digest of llama.cpp's second file, if the model has one.
    """
    require_https(url, "--url")
    if any(projector):
        require_https(projector[0], "--projector-url")
    if server == "ollama" and "/manifests/" not in url:
        raise ConfigError("--url of an Ollama model must end in /manifests/<tag>")
    try:
        into.mkdir(parents=True, exist_ok=True)
        for leftover in (into / PARTIAL, *into.glob(f"{CHECKED}*")):
            leftover.unlink(missing_ok=True)
        _settle(_ensure, server, url, sha256, into, name, files, projector)
        if mark_boot:
            (into / f"{CHECKED}{BOOT_ID.read_text().strip()}").touch()
    except OSError as error:
        raise StateError(f"cannot keep the weights in {into}: {error.strerror}") from None
    print(f"the weights match {sha256}", file=sys.stderr)


def check_weights(
    server: Server, sha256: str, folder: Path, name: str = "", files: str = "", projector: str = ""
) -> None:
    """Succeeds only if a folder holds exactly a model's weights. It writes and fetches nothing."""
    try:
        _settle(_require, server, "", sha256, folder, name, files, ("", projector))
    except OSError as error:
        raise StateError(f"cannot read {error.filename or folder}: {error.strerror}") from None
    print(f"the weights match {sha256}", file=sys.stderr)


def _settle(
    have: Callable[[Path, File], None],
    server: Server,
    url: str,
    sha256: str,
    folder: Path,
    name: str,
    files: str,
    projector: tuple[str, str],
) -> None:
    """Calls `have` for each file of the weights, and refuses all else in the folder."""
    if not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise ConfigError("--sha256 must be 64 hex digits in lower case")
    _contents(folder)  # Nothing below may follow a link that was left there.
    if server == "ollama":
        manifest = File(_manifest_path(name), url, sha256, MAX_MANIFEST)
        have(folder, manifest)
        wanted = [manifest, *_blobs(url, (folder / manifest.path).read_bytes())]
    elif server == "vllm":
        wanted = _listed(url, files, sha256)
    else:
        wanted = [File("model.gguf", url, sha256)]
        wanted += [File("mmproj.gguf", *projector)] if any(projector) else []
    _refuse_others(folder, [file.path for file in wanted])
    for file in wanted:
        have(folder, file)


def _listed(url: str, listing: str, sha256: str) -> list[File]:
    if not listing or hashlib.sha256(os.fsencode(listing)).hexdigest() != sha256:
        raise ConfigError("--files must be the listing whose SHA-256 is --sha256")
    files: dict[str, File] = {}
    for number, line in enumerate(listing.splitlines(), 1):
        found = re.fullmatch(r"([0-9a-f]{64})  ([^./][^/]*(?:/[^./][^/]*)*)", line)
        if not found or found[2] in files or not line.isprintable():
            raise ConfigError(
                f"line {number} of --files must be a digest, two spaces and a new relative path, "
                "no part of which starts with a dot"
            )
        files[found[2]] = File(found[2], f"{url.rstrip('/')}/{quote(found[2])}", found[1])
    return list(files.values())


def _manifest_path(name: str) -> str:
    found = re.fullmatch(r"(?:(\w[\w-]*)/)?(\w[\w.-]*):(\w[\w.-]*)", name, re.ASCII)
    if not found:
        raise ConfigError("--name must have the form model:tag")
    # Ollama files a name without a host under this one, wherever the bytes came from.
    return f"manifests/registry.ollama.ai/{found[1] or 'library'}/{found[2]}/{found[3]}"


def _blobs(url: str, data: bytes) -> list[File]:
    repository = url.rpartition("/manifests/")[0]
    manifest = from_json(data, _OllamaManifest, "the Ollama manifest")
    return [
        File(f"blobs/sha256-{b.digest[7:]}", f"{repository}/blobs/{b.digest}", b.digest[7:], b.size)
        for b in (manifest.config, *manifest.layers)
    ]


def _contents(directory: Path) -> list[Path]:
    paths = []
    for path in directory.iterdir():
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise StateError(f"{str(path)!a} is not a plain file; start with an empty folder")
        paths += [path, *_contents(path)] if path.is_dir() else [path]
    return paths


def _refuse_others(directory: Path, paths: Iterable[str]) -> None:
    """Refuses any other file, since a server would load an adapter or a template that lay there."""
    allowed = {directory / part for path in paths for part in (Path(path), *Path(path).parents)}
    for path in _contents(directory):
        if path not in allowed:
            raise StateError(f"{str(path)!a} is no part of the weights; start with an empty folder")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _require(directory: Path, file: File) -> None:
    if (found := _sha256(directory / file.path)) != file.sha256:
        raise VerificationError("model", f"{file.path} has SHA-256 {found}, not {file.sha256}")


def _ensure(directory: Path, file: File) -> None:
    path, partial = directory / file.path, directory / PARTIAL
    if path.exists():
        if _sha256(path) == file.sha256:
            return
        path.unlink()
    # No fsync: what a power cut damages fails the check above at the next boot.
    try:
        with partial.open("xb") as output:
            found = _download(file, output)
        if found != file.sha256:
            raise VerificationError("model", f"{file.url} has SHA-256 {found}, not {file.sha256}")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _download(file: File, output: BinaryIO) -> str:
    """Returns the SHA-256 of what it wrote. It resumes, since nobody can restart this step."""
    digest, pauses, furthest = hashlib.sha256(), iter(PAUSES), 0
    while True:
        try:
            with _over_network(_get, file.url, output.tell()) as response:
                if response.status == 200:  # The server ignored the range.
                    output.seek(0)
                    output.truncate()
                    digest = hashlib.sha256()
                while piece := _over_network(response.read1, 1 << 20):
                    digest.update(piece)
                    output.write(piece)
                    if file.limit is not None and output.tell() > file.limit:
                        raise TooLarge(f"{file.url} is larger than {file.limit:,} bytes")
                if response.length:
                    raise _Interrupted("the connection ended before the file did")
            return digest.hexdigest()
        except _Interrupted as problem:
            if output.tell() > furthest:
                pauses, furthest = iter(PAUSES), output.tell()
            if (pause := next(pauses, None)) is None:
                raise NetworkError(f"cannot fetch {file.url}: {problem}") from None
            time.sleep(pause)


class _Interrupted(Exception):
    """A download met a problem that may pass."""


def _over_network(step: Callable[..., Any], *arguments: object) -> Any:
    """Runs a step whose `OSError` is the network's, and not the disk's."""
    try:
        return step(*arguments)
    except (OSError, HTTPException, ValueError) as error:
        raise _Interrupted(f"{type(error).__name__} {str(error)[:200]!a}") from None


def _get(url: str, start: int) -> Any:
    """Asks for a file from `start` on. Unlike `urlopen`, it follows no redirect out of HTTP."""
    opener = request.OpenerDirector()
    transports = request.HTTPHandler, request.HTTPSHandler, request.UnknownHandler
    statuses = request.HTTPErrorProcessor, request.HTTPDefaultErrorHandler
    for handler in (request.ProxyHandler, *transports, request.HTTPRedirectHandler, *statuses):
        opener.add_handler(handler())
    headers = {"user-agent": "underseal"} | ({"range": f"bytes={start}-"} if start else {})
    try:
        response = opener.open(request.Request(url, headers=headers), timeout=60)
    except HTTPError as refusal:
        response = refusal
    if (status := response.status) in (200, 206):
        return response
    response.close()
    if status == 429 or status >= 500:
        raise _Interrupted(f"status {status}")
    raise NetworkError(f"cannot fetch {url}: status {status}")
