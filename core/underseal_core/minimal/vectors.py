"""Unpacks an answer's vectors, for an app that asked for floats where the client sent base64."""

import struct
from base64 import b64decode

import msgspec
from msgspec import Raw

from underseal_core.errors import FormatError
from underseal_core.minimal.members import Members, of_object

_items = msgspec.json.Decoder(list[Members]).decode


def as_floats(answer: bytes) -> bytes:
    """Returns the answer with each base64 `embedding` as numbers. All else stays as it came."""
    try:
        members = of_object(answer)
        items = _items(members["data"])
        for item in items:
            if (vector := bytes(item["embedding"])).startswith(b'"'):
                packed = b64decode(msgspec.json.decode(vector), validate=True)
                floats = struct.unpack(f"<{len(packed) // 4}f", packed)
                item["embedding"] = Raw(msgspec.json.encode(floats))
                item.pop("encoding_format", None)  # llama.cpp marks base64 so.
    except (ValueError, KeyError, RecursionError, struct.error):
        raise FormatError("the model server's answer holds no list of embeddings") from None
    return msgspec.json.encode({**members, "data": items})
