"""Building the images from a copy of this tree."""

import shutil
import subprocess
import sys

from support.containers import inputs

SOURCES = ["Makefile", "mk", "images", "core", *inputs.COMPONENTS]


def copy_source(source, target):
    target.mkdir(parents=True, exist_ok=True)
    for name in SOURCES:
        copy = shutil.copytree if (source / name).is_dir() else shutil.copy
        copy(source / name, target / name)
    (target / ".cache").mkdir()
    inputs.CACHE.mkdir(parents=True, exist_ok=True)
    (target / ".cache" / "images").symlink_to(inputs.CACHE)


def make_images(source, names, **options):
    command = ["make", "images", f"IMAGES={names}", f"PYTHON={sys.executable}"]
    subprocess.run(command, cwd=source, check=True, **options)
    return (source / "dist" / "images.txt").read_text().splitlines()
