"""What a log's own address and its witnesses show of it to anyone who asks."""

import asyncio
from collections.abc import Mapping

from underseal_core.errors import Error
from underseal_core.schema import digest
from underseal_core.tlog.checkpoint import Checkpoint
from underseal_core.tlog.keys import Verifier
from underseal_core.tlog.note import Note
from underseal_core.tlog.policy import Party
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.log import LogReader, address_of


async def view_of(party: Party, log: Verifier) -> Note:
    """Fetches the log's checkpoint from the log itself or from a witness, not yet verified."""
    prefix = "" if party.key == log else f"{digest(log.name.encode())}/"
    async with LogReader(address_of(party), HttpxFetcher()) as remote:
        return await remote.checkpoint(prefix)


async def signed_views(parties: Mapping[str, Party], log: Verifier) -> dict[str, Checkpoint]:
    """Fetches each party's checkpoint. Silence or one that the log did not sign is left out."""

    async def signed(party: Party) -> Checkpoint | None:
        try:
            return log.open_checkpoint(await view_of(party, log))
        except Error:
            return None

    found = await asyncio.gather(*map(signed, parties.values()))
    return {name: seen for name, seen in zip(parties, found, strict=True) if seen}
