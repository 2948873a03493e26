"""The log's signature over a checkpoint together with its cosignatures.

A gateway knows no witness's key, so it could not tell if a mirror had spoilt a cosignature or put
back an older one. With this, all that a mirror can do is to lag.
"""

from typing import NamedTuple

from underseal_core.errors import FormatError
from underseal_core.tlog import note, text
from underseal_core.tlog.keys import Signer, Verifier
from underseal_core.tlog.note import Note

PATH = "endorsement"  # Under the log's address.

_HEADER = b"underseal endorsement v1\n"  # No origin has a space, so this is never a checkpoint.


class Endorsement(NamedTuple):
    size: int
    serial: int  # Grows with each one that the log signs.
    cosigned: Note

    @property
    def rank(self) -> tuple[int, int]:
        return self.size, self.serial


def sign(signer: Signer, serial: int, cosigned: Note) -> bytes:
    unsigned = Note(b"%s%d\n%s" % (_HEADER, serial, cosigned.encode()), ())
    return unsigned.signed([signer.sign(unsigned)]).encode()


def verify(data: bytes, log: Verifier) -> Endorsement:
    signed = note.parse(data)
    log.verify(signed)
    if not signed.text.startswith(_HEADER):
        raise FormatError("this is not an endorsement of version 1")
    serial, _, rest = signed.text.removeprefix(_HEADER).partition(b"\n")
    cosigned = note.parse(rest)
    size = log.open_checkpoint(cosigned).size
    return Endorsement(size, text.decimal(serial, "the endorsement's serial"), cosigned)
