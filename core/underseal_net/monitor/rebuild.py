"""Rebuilds the gateway's image from a commit, with that commit's own scripts and pins."""

import subprocess
import sys
import tempfile
from pathlib import Path

from underseal_core.errors import ConfigError


def rebuilt(clone: Path, commit: str, cache: Path | None = None) -> str:
    """Returns the image's digest.

    This runs the code of a commit that the publisher names. A clone also holds branches that its
    owner never looked at, so the commit must be in the history of what is checked out.
    """
    cache = (cache or clone / ".cache" / "images").resolve()
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch)
        archive = f"--output={source / 'source.tar'}"
        missing = (
            f"commit {commit} is not in the history of what {clone} has checked out; "
            "fetch it, and check it out if you trust its build script"
        )
        ancestor = ["git", "merge-base", "--is-ancestor", "--end-of-options", commit, "HEAD"]
        _run(ancestor, clone, missing)
        _run(["git", "archive", archive, "--end-of-options", commit], clone, missing)
        _run(["tar", "--extract", "--file=source.tar"], source, f"cannot unpack commit {commit}")
        build = [sys.executable, "-m", "images.build", "gateway", f"--cache={cache}"]
        return _run(build, source, f"commit {commit} does not build").strip().partition("@")[2]


def _run(command: list[str], folder: Path, failure: str) -> str:
    try:
        return subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    except OSError as error:
        raise ConfigError(f"{failure}: {error}") from None
    except subprocess.CalledProcessError as error:
        raise ConfigError(f"{failure}\n{error.stderr.strip()[-2000:]}".strip()) from None
