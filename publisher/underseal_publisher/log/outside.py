"""Everything outside the folder that knows of the log: its addresses, witnesses and nodes."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from underseal_core.errors import ConfigError, Error, FormatError
from underseal_core.node_file.check import plan_of
from underseal_core.tlog import proof
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import Verifier
from underseal_core.urls import require_https
from underseal_core.verify.witnesses import policy_of
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.log import LogReader
from underseal_net.remote.views import signed_views
from underseal_net.storage import files
from underseal_publisher.log import nodes
from underseal_publisher.log.cosigning import wait_for
from underseal_publisher.log.nodes import NodeReader, Running
from underseal_publisher.log.publisher import Publisher


class Copy(NamedTuple):
    """A place that holds entries, as far as a checkpoint that the log signed."""

    where: str
    checkpoint: Checkpoint
    reader: Callable[[], LogReader]


@dataclass(frozen=True)
class Outside:
    hosted: list[Copy]  # At the log's address, its mirrors, and any that the user names.
    at_nodes: list[Copy]
    witnessed: dict[str, Checkpoint]  # By the witness's name.
    nodes: dict[str, Running | None]  # Those that were asked.

    @property
    def views(self) -> dict[str, Checkpoint]:
        copies = {copy.where: copy.checkpoint for copy in (*self.hosted, *self.at_nodes)}
        return copies | {f"witness {name}": seen for name, seen in self.witnessed.items()}


def look(
    publisher: Publisher, most_nodes: int = nodes.MOST_ASKED, sources: Sequence[str] = ()
) -> Outside:
    """Asks them all at once. Each of `sources`, an address or a folder, must answer."""
    service, log = publisher.service(), publisher.key
    policy = policy_of(service.log)
    known = dict.fromkeys(filter(None, (policy.logs[0].url, *_mirrors(publisher))))
    witnesses = {name: party for name, party in policy.witnesses.items() if party.url}

    async def everyone() -> Outside:
        running, witnessed, hosted = await asyncio.gather(
            nodes.survey(service, publisher.manifest(), most_nodes),
            signed_views(witnesses, log),
            asyncio.gather(*(_hosted(w, log, w in sources) for w in {*known, *sources})),
        )
        return Outside(list(filter(None, hosted)), list(_held(running, log)), witnessed, running)

    return wait_for(everyone())


class _FolderReader(LogReader):
    async def exchange(self, path: str, limit: int, body: bytes | None = None) -> tuple[int, bytes]:
        file = Path(self._url, path)
        return (200, files.read(file, limit)) if file.exists() else (404, b"")


def _reader(where: str) -> LogReader:
    if "://" not in where:
        inner = Path(where, "log")
        return _FolderReader(str(inner) if inner.is_dir() else where, HttpxFetcher())
    require_https(where, where)
    return LogReader(where, HttpxFetcher())


async def _hosted(where: str, log: Verifier, needed: bool) -> Copy | None:
    try:
        async with _reader(where) as reader:
            seen = log.open_checkpoint(await reader.checkpoint())
    except Error as error:
        if needed:
            raise ConfigError(f"{where} shows no checkpoint of this log: {error}") from None
        return None
    return Copy(where, seen, partial(_reader, where))


def _held(running: dict[str, Running | None], log: Verifier) -> Iterator[Copy]:
    for name, node in running.items():
        with suppress(FormatError):
            if node:
                seen = log.open_checkpoint(proof.parse(node.evidence.log.proof).note)
                yield Copy(f"node {name}", seen, partial(NodeReader, node))


def _mirrors(publisher: Publisher) -> Iterator[str]:
    """Yields the mirrors that the releases' gateways read."""
    for release in publisher.manifest().releases:
        with suppress(Error):  # A lost file must not hold up a withdrawal.
            yield from _mirrors_in(publisher.compose(release.compose_sha256))


@lru_cache(maxsize=32)
def _mirrors_in(compose: bytes) -> tuple[str, ...]:
    return plan_of(compose, "the release").config.log.mirrors
