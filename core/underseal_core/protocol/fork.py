"""Proof that a log signed two histories, as clients and monitors keep it."""

from typing import Literal

from underseal_core.schema import Record


class Fork(Record):
    version: Literal[1]
    checkpoints: tuple[str, str]  # Signed notes, the smaller tree first.
    tiles: dict[str, bytes]  # Of the larger tree: they give its root at the smaller one's size.
