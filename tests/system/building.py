"""Building the images from a copy of this tree."""

import shutil
import subprocess
import sys

from support.containers import inputs
from support.data import ROOT

SOURCES = ["Makefile", "pyproject.toml", "README.md", "LICENSE", "mk", "images", "core"]
SOURCES += inputs.COMPONENTS


def copy_source(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for name in SOURCES:
        copy = shutil.copytree if (source / name).is_dir() else shutil.copy
        copy(source / name, target / name)
    (target / ".cache").mkdir()
    inputs.CACHE.mkdir(parents=True, exist_ok=True)
    (target / ".cache" / "images").symlink_to(inputs.CACHE)


def make_images(source, names, **options):
    """Takes this tree's wheel, since compiling is slow. `make reproduce` compiles its own."""
    python = f"PYTHON={sys.executable}"
    subprocess.run(["make", "--silent", "wheel", python], cwd=ROOT, check=True)
    (wheel,) = ROOT.glob("dist/underseal-*-cp311-*.whl")
    command = ["make", "images", f"IMAGES={names}", f"WHEEL={wheel}", python]
    subprocess.run(command, cwd=source, check=True, **options)
    return (source / "dist" / "images.txt").read_text().splitlines()
