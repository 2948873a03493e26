"""The shipped files for monitoring, and other people's servers as processes of a test."""

import socket
import subprocess
from contextlib import contextmanager, suppress

import yaml

from support.data import ROOT
from support.service import wait_until

MONITORING = ROOT / "compose/monitoring"
PROGRAMS = ROOT / ".cache/operations/usr/bin"


def alerts():
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return [rule for group in groups for rule in group["rules"]]


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    return text


@contextmanager
def listening(command, folder, port, **environment):
    """Runs a server in `folder`, and yields the file that holds all its output."""

    def accepts():
        assert process.poll() is None, output.read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    output, environment = folder / f"{port}.out", {"HOME": str(folder), **environment}
    with (
        output.open("wb") as out,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=out, stderr=out) as process,
    ):
        try:
            wait_until(accepts)
            yield output
        finally:
            process.kill()
