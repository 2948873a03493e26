"""The pinned inputs of the images. apt and pip fetch them, and only their SHA-256 is trusted."""

import hashlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHE = ROOT / ".cache" / "images"
DEBIAN_LOCK = "images/debian.lock"
# What builds the compiled wheel. None of it is in an image.
COMPILER_LOCK = "images/compiler.txt"
HEADERS = "libpython3.11-dev"

# The packages of ours in each image, besides those of core/.
COMPONENTS = {
    "gateway": ["gateway/underseal_gateway"],
    "relay": ["relay/underseal_relay"],
    "publisher": ["publisher/underseal_publisher"],
    "client": ["client/underseal"],
}
COMPONENTS["sandbox"] = [
    "sandbox/underseal_sandbox",
    *(package for packages in COMPONENTS.values() for package in packages),
]

# Wheels for the image, whatever runs pip: it has Python 3.11, and glibc 2.36 or later.
_PLATFORMS = [
    *(f"manylinux_2_{minor}_x86_64" for minor in range(36, 4, -1)),
    "manylinux2014_x86_64",
]
PIP = [sys.executable, "-m", "pip"]
PIP_DOWNLOAD = [
    *("download", "--quiet", "--only-binary=:all:"),
    *("--python-version=3.11", "--implementation=cp"),
    *(f"--platform={platform}" for platform in _PLATFORMS),
]
# From Debian 13: a handshake costs far more on Debian 12's OpenSSL. The other two come with it.
NEWER = {"libssl3t64", "libc6", "libzstd1"}


class Failed(Exception):
    pass


class Superseded(Failed):
    """A pinned version is gone, since Debian's mirrors drop one when they get the next."""


def run(*command: str | Path, cwd: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    except FileNotFoundError:
        raise Failed(
            f"{command[0]} is not installed; docs/images.md lists what is needed"
        ) from None
    if done.returncode:
        raise Failed(f"{Path(command[0]).name} failed:\n{done.stderr.strip()}")
    return done.stdout


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_lock(path: Path) -> dict[str, str]:
    """Maps each package, as its installer names it with its version, to its file's hash."""
    pins = {}
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if found := re.fullmatch(r"([a-z0-9]\S*) --hash=sha256:([0-9a-f]{64})", line):
            pins[found[1]] = found[2]
        elif line and not line.startswith("#"):
            raise Failed(f"{path}:{number}: expected a package with its version and one hash")
    return pins


def debian_13(folder: Path) -> list[str]:
    """Returns apt's options for Debian 13, on this machine's mirrors and with lists in `folder`."""
    targets = run("apt-get", "indextargets", "--format=$(REPO_URI) $(CODENAME)", "Origin: Debian")
    mirrors = sorted(set(re.findall(r"(?m)^(\S+) [a-z]+(-security)?$", targets)))
    if not mirrors:
        raise Failed("apt knows no mirror of Debian; run `apt-get update`")
    key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    sources = (f"deb {key} {uri} trixie{part} main\n" for uri, part in mirrors)
    (folder / "sources.list").write_text("".join(sources))
    (folder / "status").touch()
    (folder / "lists").mkdir()
    settings = {
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State": folder,
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "APT::Install-Recommends": "false",
        "APT::Sandbox::User": "root",
        "Acquire::Retries": 3,
    }
    options = [f"--option={name}={value}" for name, value in settings.items()]
    run("apt-get", "-qq", *options, "update", "--error-on=any")
    return options


def download_debs(packages: Collection[str], into: Path) -> None:
    """Fetches packages, each named as `NAME:amd64` with or without `=VERSION`."""
    newer = [each for each in packages if each.partition(":")[0] in NEWER]
    if older := [each for each in packages if each not in newer]:
        run("apt-get", "download", "-qq", *older, cwd=into)
    if newer:
        with tempfile.TemporaryDirectory() as lists:
            run("apt-get", "download", "-qq", *debian_13(Path(lists)), *newer, cwd=into)


def debs(lock: Path, cache: Path, *, headers: bool = False) -> list[Path]:
    """Returns the images' packages, or else the one with their Python's headers."""

    def download(pins: dict[str, str], into: Path) -> None:
        try:
            download_debs(pins, into)
        except Failed as error:
            if "was not found" not in str(error):
                raise
            raise Superseded(
                f"{error}\nhint: run `apt-get update`. If Debian has replaced these versions, add "
                f"its snapshot archive for the date in {DEBIAN_LOCK} to apt's sources, or move to "
                "the new versions, and so to new digests, with `make images-lock`"
            ) from None

    pins = {k: v for k, v in read_lock(lock).items() if k.startswith(HEADERS) == headers}
    return _cached(pins, cache, download)


def wheels(lock: Path, cache: Path) -> list[Path]:
    def download(pins: dict[str, str], into: Path) -> None:
        wanted = into / "requirements.txt"
        wanted.write_text("".join(lock_line(*pin) for pin in pins.items()))
        run(*PIP, *PIP_DOWNLOAD, "--no-deps", "--require-hashes", "-r", wanted, "--dest", into)

    return _cached(read_lock(lock), cache, download)


def lock_line(package: str, digest: str) -> str:
    return f"{package} --hash=sha256:{digest}\n"


def _cached(
    pins: dict[str, str], cache: Path, download: Callable[[dict[str, str], Path], None]
) -> list[Path]:
    def missing() -> dict[str, str]:
        return {
            package: digest
            for package, digest in pins.items()
            if not (cache / digest).is_file() or sha256(cache / digest) != digest
        }

    if wanted := missing():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            download(wanted, Path(scratch))
            for path in Path(scratch).iterdir():
                if (digest := sha256(path)) in wanted.values():
                    path.replace(cache / digest)
        if wrong := missing():
            raise Failed(f"not the pinned bytes: {', '.join(wrong)}")
    return [cache / digest for digest in pins.values()]


def exit_on_failure(main: Callable[[Sequence[str]], None]) -> None:
    try:
        main(sys.argv[1:])
    except Failed as error:
        sys.exit(f"error: {error}")
