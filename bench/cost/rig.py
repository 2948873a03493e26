"""The processes under test and their peers. Each starts when a row first needs it."""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from string import Template
from typing import Any, TypeVar
from unittest.mock import patch

from cost import model
from cost.load import Server
from cost.measure import Sample, require
from support.data import ROOT
from underseal_core.protocol.constants import GATEWAY_PATH
from underseal_publisher.log.publisher import Publisher
from underseal_sandbox.plan import SandboxOptions
from underseal_sandbox.ports import reserved
from underseal_sandbox.prepare import prepared
from underseal_sandbox.processes import Processes

T = TypeVar("T")

WHEEL = ROOT / "dist/wheel"
BUILDS = "plain", "compiled"
BIN = Path(sys.executable).parent
# One thread for WebCrypto costs ohttp-ts the least CPU.
PEER = ["env", "UV_THREADPOOL_SIZE=1", "node", str(ROOT / ".cache/node/bench.mjs")]


class Rig:
    def __init__(self, stack: ExitStack, folder: Path, quick: bool) -> None:
        self.stack = stack
        self.quick = quick
        self._folder = folder

    def scaled(self, count: int) -> int:
        return max(count // 25, 2) if self.quick else count

    def rounds(self, *samples: Callable[[], T], count: int, warm: bool = True) -> list[list[T]]:
        """The samples take turns, so that all of them meet the same noise."""
        skipped = int(warm and not self.quick)
        rounds = [[take() for take in samples] for _ in range(1 if self.quick else skipped + count)]
        return [list(figures) for figures in zip(*rounds[skipped:], strict=True)]

    def medians(self, *samples: Sample, count: int = 5, warm: bool = True) -> list[float]:
        return list(map(statistics.median, self.rounds(*samples, count=count, warm=warm)))

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._folder))

    @cached_property
    def model(self) -> Server:
        return self.start(lambda at: [sys.executable, "-m", model.__name__, at], model.PATH)

    @cached_property
    def service(self) -> Processes:
        """TDX with a GPU, in front of `model`."""
        return self.stack.enter_context(self.new_service())

    @cached_property
    def services(self) -> dict[str, Processes]:
        """`service` on each of `BUILDS`."""
        plain = self.service
        with running_as("compiled"):
            return {"plain": plain, "compiled": self.stack.enter_context(self.new_service())}

    @contextmanager
    def new_service(self, **options: Any) -> Iterator[Processes]:
        options = {"backend": self.model.origin, "model": model.NAME, "relay_rate": 0, **options}
        with (
            prepared(self.folder(), SandboxOptions(**options)) as plan,
            Processes(plan) as processes,
        ):
            yield processes

    @cached_property
    def ohttp_ts(self) -> Server:
        return self.start(lambda at: [*PEER, "gateway", at, self.model.origin], GATEWAY_PATH)

    def nginx(self, path: str) -> Server:
        """`/proxy` is a plain reverse proxy and `/relay` a relay."""

        def command(listen: str) -> list[str | Path]:
            folder = self.folder()
            template = Template(Path(__file__).with_name("nginx.conf").read_text())
            model_at = self.model.origin.removeprefix("http://")
            text = template.safe_substitute(listen=listen, model=model_at)
            (folder / "nginx.conf").write_text(text)
            return ["/usr/sbin/nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf"]

        return self.start(command, path)

    def relay(self, workers: int = 1) -> Server:
        """It counts each address's requests, against a limit that it never reaches."""

        def command(listen: str) -> list[str | Path]:
            config = self.folder() / "relay.toml"
            config.write_text(
                f'version = 1\nlisten = "{listen}"\nworkers = {workers}\nrate = 1000000\n'
                f'[nodes]\na = "{self.model.origin}{GATEWAY_PATH}"\n'
            )
            return [BIN / "underseal-relay", "--config", config]

        return self.start(command, "/a")

    def proxy(self) -> Server:
        command = BIN / "underseal", "proxy", "--service", service_file(self.service)
        return self.start(lambda at: [*command, "--listen", at], model.PATH)

    def start(self, command: Callable[[str], Sequence[str | Path]], path: str) -> Server:
        port = self.stack.enter_context(reserved())
        listen = f"127.0.0.1:{port}"
        pid = self.stack.enter_context(_listening(command(listen), port, self.folder() / "log"))
        return Server(pid, f"http://{listen}", path)


@contextmanager
def running_as(build: str) -> Iterator[None]:
    """Makes the processes that start in this block run one of `BUILDS`."""
    with patch.dict(os.environ):
        if build == "compiled":
            require(any(WHEEL.rglob("*.so")), "there is no compiled code; run `make wheel`")
            os.environ["PYTHONPATH"] = os.pathsep.join((str(WHEEL), os.environ["PYTHONPATH"]))
        yield


def service_file(service: Processes) -> Path:
    return Publisher(service.plan.path("publisher")).service_path


def gateway_of(service: Processes) -> Server:
    return Server(service.running["node-1"].pid, service.plan.url("node-1"), GATEWAY_PATH)


@contextmanager
def _listening(command: Sequence[str | Path], port: int, log: Path) -> Iterator[int]:
    with log.open("wb") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            deadline = time.monotonic() + 60
            while not _accepts(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command} did not start: {log.read_text()}")
                time.sleep(0.02)
            yield process.pid
        finally:
            process.terminate()


def _accepts(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
