"""Compiles the hot modules of the tree in this folder, and packs it all as a wheel.

`images.wheel` runs this with nothing on the path but pinned wheels.
"""

import os
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.wheel import WheelBuilder
from mypyc.build import mypycify

TAG = "cp311-cp311-manylinux_2_28_x86_64"
SUFFIX = ".cpython-311-x86_64-linux-gnu.so"
FLAGS = [
    *("-target", "x86_64-linux-gnu.2.28", "-mcpu=baseline", "-shared", "-fPIC", "-s", "-g0"),
    *("-O1", "-fwrapv", "-fno-strict-aliasing", "-fstack-protector-strong"),
    *("-fvisibility=hidden", "-w"),
]


class Builder(WheelBuilder):  # type: ignore[misc]
    def get_default_build_data(self) -> dict[str, Any]:
        return {**super().get_default_build_data(), "tag": TAG, "pure_python": False}


def main(zig: str, headers: str) -> None:
    os.umask(0o022)
    hot = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["underseal"]["compiled"]
    folders = {Path(package).name: Path(package).parent for package in hot}
    # One library for each package, so that an image holds no code of another's.
    groups: list[tuple[list[str], str | None]] = [
        ([f"{package}/{name}.py" for name in names], f"{Path(package).name}.compiled")
        for package, names in hot.items()
    ]
    files = [file for files, _ in groups for file in files]
    extensions = mypycify(["--follow-imports=silent", *files], separate=groups)

    def link(extension: Any) -> None:
        package = extension.name.partition(".")[0]
        output = folders[package] / (extension.name.replace(".", "/") + SUFFIX)
        includes = [f"{headers}/python3.11", headers, *sorted(extension.include_dirs)]
        command = [zig, "cc", *FLAGS, *(f"-I{folder}" for folder in includes)]
        subprocess.run([*command, *extension.sources, "-o", output], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(link, sorted(extensions, key=lambda each: "__mypyc" not in each.name)))
    list(Builder(".").build(directory="dist", versions=["standard"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # To free mypy's objects one by one takes longer than its work did.
