"""Reads the files in which platforms list their boot images."""

from pathlib import Path

from underseal_core.node_file.platforms import of_file
from underseal_core.workload import Image
from underseal_net.storage import files


def read_registries(*paths: Path) -> list[Image]:
    rows: list[Image] = []
    for path in paths:
        data = files.read(path)
        rows += of_file(data).read_registry(data, str(path))
    return rows
