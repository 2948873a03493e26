"""Builds the compiled wheel into DIST, with a pinned compiler and pinned headers."""

import argparse
import re
import shutil
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path

from images import inputs, lock
from images.inputs import ROOT, Failed, run

_PATTERN = "underseal-*-cp311-*.whl"
# Most of Zig's files are for other systems, or for C++.
_is_unused = re.compile(
    r"ziglang/lib/(libcxx|libtsan|libc/(mingw|musl|wasi|include/"
    r"(?!generic-glibc|any-linux|x86[^/]*-linux)))"
).match


def build(dist: Path, cache: Path, debian_lock: Path = ROOT / inputs.DEBIAN_LOCK) -> Path:
    if sys.version_info[:2] != (3, 11):
        raise Failed("the pinned compiler needs Python 3.11: make PYTHON=python3.11")
    (headers,) = inputs.debs(debian_lock, cache, headers=True)
    dist.mkdir(parents=True, exist_ok=True)
    for old in dist.glob(_PATTERN):
        old.unlink()
    with tempfile.TemporaryDirectory() as scratch:
        built = _compiled(headers, Path(scratch), cache)
        return Path(shutil.copyfile(built, dist / built.name))


def _sources() -> list[Path]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    found = (
        path.relative_to(ROOT)
        for folder in ("images", *packages)
        for path in (ROOT / folder).rglob("*")
        if path.is_file()
    )
    kept = [path for path in found if not any(p.startswith((".", "__pyc")) for p in path.parts)]
    return [*kept, *map(Path, ("pyproject.toml", "README.md", "LICENSE"))]


def _compiled(headers: Path, scratch: Path, cache: Path) -> Path:
    tree, tools, system = scratch / "tree", scratch / "tools", scratch / "system"
    for name in _sources():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, tree / name)
    # mypyc reads the types of the gateway's libraries.
    for pins in ("gateway/requirements.txt", inputs.COMPILER_LOCK):
        for wheel in inputs.wheels(ROOT / pins, cache):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(tools, [n for n in archive.namelist() if not _is_unused(n)])
    run("dpkg-deb", "--extract", headers, system)
    (zig := tools / "ziglang/zig").chmod(0o755)
    # Nothing of the host gets in: no variable, no installed package and no header.
    clean = ["env", "-i", f"HOME={scratch}", f"PYTHONPATH={tools}", "PYTHONHASHSEED=0"]
    script = [sys.executable, "-SPB", "images/compiling.py"]
    run(*clean, *script, zig, system / "usr/include", cwd=tree)
    return next((tree / "dist").glob(_PATTERN))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m images.wheel", description=__doc__)
    parser.add_argument("--dist", type=Path, default=ROOT / "dist")
    parser.add_argument("--cache", type=Path, default=inputs.CACHE)
    options = parser.parse_args(arguments)
    dist, cache = options.dist.resolve(), options.cache.resolve()
    try:
        print(build(dist, cache))
    except inputs.Superseded:  # No release pins this wheel. `images.build` never does this.
        print("warning: Debian has replaced the pinned headers; taking its newest", file=sys.stderr)
        with tempfile.NamedTemporaryFile() as fresh:
            lock.lock_debian(Path(fresh.name))
            print(build(dist, cache, Path(fresh.name)))


if __name__ == "__main__":
    inputs.exit_on_failure(main)
