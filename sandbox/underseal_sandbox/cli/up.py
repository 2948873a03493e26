"""`underseal-sandbox up`: a service that keeps running, and the files that describe it."""

import json
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import filelock

from underseal._report import NO_PROTECTION
from underseal_core.errors import ConfigError
from underseal_core.protocol.service import Service
from underseal_net.storage import files
from underseal_sandbox.plan import SandboxOptions
from underseal_sandbox.prepare import prepared
from underseal_sandbox.processes import Processes


def up(directory: Path, options: SandboxOptions) -> None:
    folder, lock = directory.resolve() / "parties", directory / "sandbox.lock"
    service, description = directory / "service.toml", directory / "sandbox.json"
    mark = folder / ".underseal-sandbox"  # Only an earlier sandbox's files may be replaced.
    for path in (folder, service, description):
        if path.exists() and not (_simulated(path) if path is service else mark.exists()):
            raise ConfigError(f"{path} exists and is not a sandbox's; choose another --dir")
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: sys.exit(0))
    try:
        held = filelock.FileLock(lock, blocking=False).acquire()
    except filelock.Timeout:
        raise ConfigError(f"a sandbox is already running in {directory}") from None
    except OSError as error:
        raise ConfigError(f"{directory}: {error.strerror}") from None
    with held:
        description.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        files.write_atomically(mark, b"")
        with prepared(folder, options) as plan, Processes(plan) as processes:
            files.write_atomically(service, files.read(plan.path("publisher/service.toml")), 0o644)
            files.write_atomically(description, json.dumps(_describe(processes), indent=2).encode())
            print(
                f"The sandbox is up. {NO_PROTECTION}\n"
                f"Try: underseal chat --service {shlex.quote(str(service))} Hello\n"
                + (f"with UNDERSEAL_API_KEY set to api_key in {description}\n" * options.tokens)
                + "Ctrl-C stops it.",
                flush=True,
            )
            try:
                while True:
                    time.sleep(0.2)
                    # A party that someone kills stays dead, but not as a zombie.
                    for process in processes.running.values():
                        process.poll()
            finally:
                description.unlink(missing_ok=True)


def _simulated(service: Path) -> bool:
    """Whether a service file is a sandbox's. A real one may have taken an earlier one's place."""
    try:
        return files.load_toml(service, Service).simulated is not None
    except ConfigError:
        return False


def _describe(processes: Processes) -> dict[str, object]:
    plan, running = processes.plan, processes.running
    nodes = [
        {
            "name": name,
            "relay_url": f"{plan.url('relay')}/{name}",
            "gateway_url": plan.gateway_url(name),
            "pid": running[name].pid,
        }
        for name in plan.nodes
    ]
    relay = {"url": plan.url("relay"), "pid": running["relay"].pid}
    tokens = {"api_key": plan.api_key} if plan.api_key else {}
    return {"relay": relay, "nodes": nodes, "model": plan.options.model, **tokens}
