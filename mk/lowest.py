"""Prints the lowest versions that pyproject.toml admits: of Python, or of each package."""

import re
import sys
import tomllib
from pathlib import Path


def pin(requirement):
    match = re.fullmatch(r"([\w-]+)>=([\d.]+)(,<[\d.]+)?", requirement)
    if not match:
        sys.exit(f"error: pyproject.toml must give {requirement!r} as NAME>=LOWEST")
    return f"{match[1]}=={match[2]}"


def main(what):
    settings = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())
    project = settings["project"]
    groups = [
        settings["build-system"]["requires"],
        project["dependencies"],
        *project["optional-dependencies"].values(),
    ]
    wanted = {
        "python": {f"python{project['requires-python']}"},
        "packages": {r for group in groups for r in group if not r.startswith("underseal[")},
    }
    print(*sorted(map(pin, wanted[what])), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
