"""The log's side of C2SP tlog-witness: asking witnesses to cosign a checkpoint."""

import asyncio
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

from underseal_core.errors import ConfigError, Error, FormatError, NetworkError, StateError
from underseal_core.tlog import note, text
from underseal_core.tlog.keys import Verifier
from underseal_core.tlog.note import Note, Signature
from underseal_core.tlog.policy import Party
from underseal_core.tlog.tree import Tree
from underseal_net.httpx_fetcher import HttpxFetcher
from underseal_net.remote.log import LogReader, address_of
from underseal_publisher.witness.witness import Witness

T = TypeVar("T")

_ATTEMPTS = 3


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine to its end in a new thread, as the caller's may already run a loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, work).result()


@dataclass(frozen=True)
class Round:
    """One checkpoint, put to all witnesses at once."""

    signed: Note
    tree: Tree
    last_size: int  # What the witnesses have probably seen. One that differs says so.
    built_in: Mapping[Verifier, Witness]
    now: int

    def ask(self, witnesses: Mapping[str, Party]) -> tuple[list[Signature], dict[str, str]]:
        """Returns the verified cosignatures, and why each of the other witnesses gave none."""
        answers = wait_for(self._ask_all(witnesses))
        lines = [answer for answer in answers.values() if isinstance(answer, Signature)]
        return lines, {name: why for name, why in answers.items() if isinstance(why, str)}

    async def _ask_all(self, witnesses: Mapping[str, Party]) -> dict[str, Signature | str]:
        answers = await asyncio.gather(*map(self._ask, witnesses.values()))
        return dict(zip(witnesses, answers, strict=True))

    async def _ask(self, witness: Party) -> Signature | str:
        try:
            answer = Note(self.signed.text, note.parse_signatures(await self._submit(witness)))
            witness.key.verify(answer)
        except Error as error:
            return str(error)
        return witness.key.line(answer) or "it sent no cosignature"

    async def _submit(self, witness: Party) -> bytes:
        old_size = self.last_size
        for _ in range(_ATTEMPTS):
            path = self.tree.consistency_proof(old_size)
            body = text.encode_numbered_path("old", old_size, path, self.signed.encode())
            status, answer = await self._post(witness, body)
            if status == 200:
                return answer
            if status != 409:
                reason = answer[:200].decode(errors="replace").strip()
                raise NetworkError(f"it answered {status}: {reason!a}")
            old_size = text.decimal(answer.removesuffix(b"\n"), "the size that it last saw")
            if old_size > self.tree.size:
                raise StateError(
                    f"it claims to have seen {old_size:,} entries, and this log has "
                    f"{self.tree.size:,}; if the log came from a backup, publish nothing with it"
                )
        raise FormatError("it keeps answering 409, so it may hold another root for this size")

    async def _post(self, witness: Party, body: bytes) -> tuple[int, bytes]:
        if witness.key in self.built_in:
            return self.built_in[witness.key].add_checkpoint(body, self.now)
        if witness.url is None:
            raise ConfigError("it is not built in, and its line in the log policy has no address")
        async with LogReader(address_of(witness), HttpxFetcher()) as remote:
            return await remote.exchange("add-checkpoint", note.MAX_SIZE, body)
