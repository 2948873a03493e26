"""Our own test vectors, read as docs/protocol.md describes."""

import copy
import json
from base64 import b64decode, b64encode
from functools import cache, reduce
from operator import getitem

from support.data import ROOT


@cache
def vector(name):
    return json.loads((ROOT / "docs" / "vectors" / f"{name}.json").read_bytes())


def edited(original, edits):
    result = copy.deepcopy(original)
    for edit in edits:
        *above, key = edit["path"]
        holder = reduce(getitem, above, result)
        if "flip" in edit:
            data = bytearray(b64decode(holder[key]))
            data[edit["flip"]] ^= 1
            holder[key] = b64encode(data).decode()
        else:
            holder[key] = edit["set"]
    return result
