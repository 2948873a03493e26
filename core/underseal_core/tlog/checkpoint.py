"""C2SP tlog-checkpoint: the text of the note in which a log commits to its tree."""

from base64 import b64encode
from typing import NamedTuple

from underseal_core.errors import FormatError
from underseal_core.tlog import text
from underseal_core.tlog.note import Note


class Checkpoint(NamedTuple):
    origin: str
    size: int
    root: bytes

    def encode(self) -> bytes:
        return b"%s\n%d\n%s\n" % (self.origin.encode(), self.size, b64encode(self.root))


def parse(note: Note) -> Checkpoint:
    """Reads the checkpoint in a note, and checks no signature. Extension lines are ignored."""
    lines = note.text.split(b"\n")[:-1]
    if len(lines) < 3 or not all(lines):
        raise FormatError("a checkpoint needs an origin, a size and a root, and no empty line")
    size = text.decimal(lines[1], "the checkpoint's size")
    return Checkpoint(lines[0].decode(), size, text.digest(lines[2], "the checkpoint's root"))
