"""C2SP tlog-proof: an inclusion proof with the checkpoint that it leads to."""

from typing import NamedTuple

from underseal_core.errors import FormatError
from underseal_core.tlog import note, text
from underseal_core.tlog.note import Note

_HEADER = b"c2sp.org/tlog-proof@v1\n"
_EXTRA = b"extra "


class Proof(NamedTuple):
    position: int  # The entry's index.
    path: tuple[bytes, ...]
    note: Note

    def encode(self) -> bytes:
        body = text.encode_numbered_path("index", self.position, self.path, self.note.encode())
        return _HEADER + body


def parse(data: bytes) -> Proof:
    if not data.startswith(_HEADER):
        raise FormatError("the proof is not a tlog-proof of version 1")
    body = data.removeprefix(_HEADER)
    if body.startswith(_EXTRA):  # Nothing authenticates it, so it is dropped.
        extra, _, body = body.removeprefix(_EXTRA).partition(b"\n")
        text.base64(extra, "the proof's extra line")
    index, path, signed = text.parse_numbered_path(body, "index")
    return Proof(index, path, note.parse(signed))
