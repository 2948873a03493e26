"""The shipped files for monitoring, and other people's servers as processes of a test."""

import os
import signal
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
    """Runs a server in `folder`, and yields its process. Its output goes to a file there."""

    def accepts():
        assert process.poll() is None, output.read_text()
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    output, environment = folder / f"{port}.out", {"HOME": str(folder), **environment}
    options = {"cwd": folder, "env": environment, "start_new_session": True}
    with (
        output.open("wb") as out,
        subprocess.Popen(command, stdout=out, stderr=out, **options) as process,
    ):
        try:
            wait_until(accepts)
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With its workers.
