"""Pins the images' inputs to what Debian and PyPI offer now."""

import re
import tempfile
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path

from images import inputs
from images.inputs import ROOT, run

# Python and the libraries that our code makes it load. Debian's own dependencies would add dpkg.
DEBIAN = """
    ca-certificates libbz2-1.0 libc6 libexpat1 libffi8 libgcc-s1 liblzma5 libpython3.11-minimal
    libpython3.11-stdlib libsqlite3-0 libssl3t64 libstdc++6 libuuid1 libzstd1 python3.11-minimal
    zlib1g
""".split()  # noqa: SIM905

# What each image needs of the plain install, which is the client's. Its extra comes on top.
_VERIFIER = {"certifi", "cryptography", "dcap-qvl", "msgspec", "pyhpke", "pyjwt"}
SHARED = {
    "gateway": _VERIFIER,
    "relay": {"msgspec"},
    "publisher": _VERIFIER | {"anyio", "filelock", "httpx", "pyyaml", "typer"},
}
# cffi asks for this to parse C, but cryptography loads only cffi's compiled part.
_UNUSED = {("gateway", "pycparser")}


def requirements(component: str) -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, plain = project["optional-dependencies"], project["dependencies"]
    if component == "client":
        return [*plain]
    if component == "sandbox":
        return [*plain, *(line for extra in SHARED for line in extras[extra])]
    shared = [line for line in plain if re.split(r"[^\w-]", line)[0] in SHARED[component]]
    return [*shared, *extras[component]]


def lock_debian(path: Path) -> None:
    today = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    lines = [f"# Debian 12 and 13 as of {today}. Written by `make images-lock`.\n"]
    with tempfile.TemporaryDirectory() as scratch:
        inputs.download_debs([f"{name}:amd64" for name in (*DEBIAN, inputs.HEADERS)], Path(scratch))
        for deb in sorted(Path(scratch).iterdir()):
            package = run("dpkg-deb", "--showformat=${Package}:amd64=${Version}", "--show", deb)
            lines.append(inputs.lock_line(package, inputs.sha256(deb)))
    path.write_text("".join(lines))


def lock_wheels(path: Path, wanted: Sequence[str], purpose: str) -> None:
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        # pip judges markers by the Python that runs it, and some ask for the very patch release.
        pip = [*inputs.PIP, "--python=/usr/bin/python3.11"]
        run(*pip, *inputs.PIP_DOWNLOAD, "--dest", scratch, *wanted)
        for wheel in Path(scratch).iterdir():
            name, version = wheel.name.lower().split("-")[:2]
            if (path.parent.name, name) not in _UNUSED:
                pin = f"{name.replace('_', '-')}=={version}"
                lines.append(inputs.lock_line(pin, inputs.sha256(wheel)))
    header = f"# The wheels {purpose}. Written by `make images-lock`.\n"
    path.write_text(header + "".join(sorted(lines)))


def lock_compiler() -> None:
    """Takes the mypy that `make lint` runs, since mypyc compiles only what passes its checks."""
    mypy = re.findall(r"(?m)^mypy==.*", (ROOT / "tests/requirements.txt").read_text())
    wanted = [*mypy, "hatchling", "setuptools", "ziglang"]
    lock_wheels(ROOT / inputs.COMPILER_LOCK, wanted, "that build the compiled wheel")


def main(arguments: Sequence[str]) -> None:
    lock_debian(ROOT / inputs.DEBIAN_LOCK)
    for component in inputs.COMPONENTS:
        path = ROOT / component / "requirements.txt"
        lock_wheels(path, requirements(component), f"in the {component}'s image")
    lock_compiler()


if __name__ == "__main__":
    inputs.exit_on_failure(main)
