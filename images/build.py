"""Builds images into DIST/images/NAME (skopeo's `dir:` form) and lists them in DIST/images.txt."""

import argparse
import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from images import context, inputs, wheel
from images.inputs import run


def buildah(storage: Path) -> list[str]:
    return ["buildah", "--storage-driver=vfs", f"--root={storage}/root", f"--runroot={storage}/run"]


def build(component: str, dist: Path, ours: Path, cache: Path) -> None:
    source, layout = dist / "context" / component, dist / "images" / component
    for folder in (source, layout):
        shutil.rmtree(folder, ignore_errors=True)
    context.prepare(component, source, ours, cache)
    layout.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        tool = buildah(Path(scratch))
        run(
            *(*tool, "build", "--quiet", "--isolation=chroot", "--format=oci", "--layers=false"),
            *("--platform=linux/amd64", "--timestamp=0", "--identity-label=false"),
            *("--omit-history", "--tag=localhost/image", source),
        )
        # Uncompressed, so that the digest does not depend on a version of gzip.
        run(*tool, "push", "--quiet", "--disable-compression", "localhost/image", f"dir:{layout}")


def digest(layout: Path) -> str:
    """Returns the digest that a registry gives the image, and that a compose file pins."""
    return f"sha256:{inputs.sha256(layout / 'manifest.json')}"


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m images.build", description=__doc__)
    parser.add_argument("components", nargs="+", choices=inputs.COMPONENTS)
    parser.add_argument("--dist", type=Path, default=inputs.ROOT / "dist")
    parser.add_argument("--cache", type=Path, default=inputs.CACHE)
    parser.add_argument("--wheel", type=Path, help="one that `make wheel` built from this tree")
    options = parser.parse_args(arguments)
    os.umask(0o022)
    dist, listing = options.dist.resolve(), ""
    (dist / "images.txt").unlink(missing_ok=True)
    ours = options.wheel or wheel.build(dist, options.cache.resolve())
    for component in options.components:
        build(component, dist, ours, options.cache.resolve())
        listing += f"underseal-{component}@{digest(dist / 'images' / component)}\n"
    (dist / "images.txt").write_text(listing)
    print(listing, end="")


if __name__ == "__main__":
    inputs.exit_on_failure(main)
