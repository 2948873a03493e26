"""The `monitor` command."""

import asyncio
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from underseal_core.errors import NetworkError
from underseal_core.protocol.service import Service
from underseal_net.monitor.monitor import Monitor
from underseal_net.monitor.registries import read_registries
from underseal_net.storage import files
from underseal_publisher.cli.console import Registry, say, warn

FOLLOW_INTERVAL = 60


def monitor(
    service: Annotated[Path, Option(metavar="FILE", help="The service file.")],
    registry: Registry,
    log: Annotated[
        str | None, Option(metavar="URL", help="The log, if the service file does not say.")
    ] = None,
    state: Annotated[
        Path, Option(metavar="DIR", help="Where the monitor remembers what it saw.")
    ] = Path("underseal-monitor"),
    since: Annotated[
        int, Option(metavar="ENTRY", min=0, help="Pass over findings in earlier entries.")
    ] = 0,
    follow: Annotated[
        bool, Option("--follow", help="Check every minute until there is a finding.")
    ] = False,
) -> None:
    """Check a log's entries and its witnesses' views. Exits with 1 on a fork or a mismatch."""
    trust = files.load_toml(service, Service).log
    watcher = Monitor(trust, log, read_registries(*registry), state, say, since)
    asyncio.run(watcher.check(time.time))
    while follow:
        time.sleep(FOLLOW_INTERVAL)
        try:
            asyncio.run(watcher.check(time.time))
        except NetworkError as error:
            if time.time() > (watcher.vouched_until or 0):
                raise
            warn(str(error))
