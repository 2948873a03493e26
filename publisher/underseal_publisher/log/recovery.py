"""Brings a copy of the folder up to date, from sources that are not trusted."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from underseal_core.errors import Error, FormatError
from underseal_core.protocol import endorsement
from underseal_core.protocol.manifest import MAX_ROSTER, Entry, roster_path
from underseal_core.release_log import entries, invariants
from underseal_core.schema import digest
from underseal_core.tlog import note, tiles
from underseal_core.tlog.tiles import ENTRIES, WIDTH, Tile
from underseal_core.verify.witnesses import policy_of
from underseal_net.storage import files
from underseal_publisher.log import nodes
from underseal_publisher.log.cosigning import wait_for
from underseal_publisher.log.outside import Copy, Outside
from underseal_publisher.log.publisher import Publisher


def catch_up(publisher: Publisher, outside: Outside) -> list[str]:
    """Takes in every entry that some copy can supply, and returns what went wrong on the way."""
    copies = sorted((*outside.hosted, *outside.at_nodes), key=lambda c: -c.checkpoint.size)
    problems = []
    for copy in copies:
        if copy.checkpoint.size > (size := publisher.size()):
            try:
                missed = wait_for(_entries(copy, size))
                publisher.require_leads_to(missed, copy.checkpoint)
                lacking = wait_for(_fetch_named(publisher, missed, copies))
                last = entries.read(missed[-1])
                if isinstance(last, Entry) and roster_path(last.roster) in lacking:
                    raise FormatError("the roster of its last entry is in no copy")
                publisher.replay(missed, copy.checkpoint)
                problems += [f"no copy has {path}; put it under log/" for path in lacking]
            except Error as error:
                problems.append(f"cannot catch up from {copy.where}: {error}")
    return problems


def confirmed(publisher: Publisher, outside: Outside) -> bool:
    """Whether those that answered would know of any later entry that was in force.

    That takes a witness of every quorum, or most of the nodes. A mirror may lag by any amount.
    """
    policy = policy_of(publisher.trust())
    others = dict.fromkeys(policy.witnesses.keys() - outside.witnessed.keys(), 1)
    return policy.quorum_time(others) is None or wait_for(_most_nodes_agree(publisher, outside))


def mirror(publisher: Publisher, outside: Outside) -> None:
    """Takes in the newest entries and cosignatures, as a standby does."""

    async def fetch(copy: Copy) -> bytes:
        async with copy.reader() as reader:
            return await reader.get(endorsement.PATH, note.MAX_SIZE)

    catch_up(publisher, outside)
    for copy in outside.hosted:
        with suppress(Error):
            publisher.serve_endorsed(wait_for(fetch(copy)))


async def _most_nodes_agree(publisher: Publisher, outside: Outside) -> bool:
    service, manifest = publisher.service(), publisher.manifest()
    path = tiles.last_bundle(publisher.size()).path
    bundle = files.read(publisher.log_directory / path, tiles.MAX_BUNDLE)
    heard = ((name, node) for name, node in outside.nodes.items() if node)
    agree = await asyncio.gather(
        *(nodes.ends_with(service, manifest, *each, path, bundle) for each in heard)
    )
    return 2 * sum(agree) > len(outside.nodes)


async def _entries(copy: Copy, start: int) -> list[bytes]:
    size, found = copy.checkpoint.size, []
    async with copy.reader() as reader:
        for number in range(start // WIDTH, (size - 1) // WIDTH + 1):
            bundle = Tile.at(ENTRIES, number, size)
            found += tiles.entries(await reader.tile(bundle))[: bundle.width]
    return found[start % WIDTH :]


async def _fetch_named(publisher: Publisher, missed: list[bytes], copies: list[Copy]) -> list[str]:
    """Stores the rosters and compose files that the entries name. Returns those that none has."""
    lacking = []
    for path in dict.fromkeys(path for entry in missed for path in _named(entry)):
        file = publisher.log_directory / path
        for copy in copies:
            if file.exists():
                break
            with suppress(Error):
                async with copy.reader() as reader:
                    data = await reader.get(path, MAX_ROSTER)
                if digest(data) == file.name:
                    files.write_atomically(file, data, 0o644)
        if not file.exists():
            lacking.append(path)
    return lacking


def _named(data: bytes) -> Iterator[str]:
    entry = entries.read(data)
    if isinstance(entry, Entry):
        yield roster_path(entry.roster)
    for release in entries.releases_of(data).releases:
        for sha256 in (release.compose_sha256, *invariants.backend_composes(release)):
            yield f"compose/{sha256}"
