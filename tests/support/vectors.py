"""Our own test vectors, read as docs/protocol.md describes."""

import gzip
import json
import re
from base64 import b64decode, b64encode
from functools import cache, reduce
from operator import getitem

from support.data import ROOT, data_bytes

_PEM = r"BEGIN [^-]+-----([^-]+)"


@cache
def vector(name):
    (path,) = (ROOT / "docs" / "vectors").glob(f"{name}.json*")
    data = path.read_bytes()
    return json.loads(gzip.decompress(data) if path.suffix == ".gz" else data)


def loaded(value):
    """Puts real evidence in the place of each object that names a file of it."""
    if not isinstance(value, dict):
        return value
    if "file" not in value:
        return {key: loaded(each) for key, each in value.items()}
    data = data_bytes(f"attestation/{value['file']}")
    return {
        "bytes": lambda: b64encode(data).decode(),
        "text": data.decode,
        "hex": lambda: b64encode(bytes.fromhex(data.decode())).decode(),
        "pem": lambda: "".join(re.findall(_PEM, data.decode())[value.get("index", 0)].split()),
        "nonce": lambda: json.loads(data)["nonce"],
        "x5c": lambda: {key["kid"]: key["x5c"] for key in json.loads(data)["keys"]},
    }[value["read"]]()


def edited(original, edits):
    result = loaded(original)  # Edits change only objects, and this copies those.
    for edit in edits:
        *above, key = edit["path"]
        holder = reduce(getitem, above, result)
        if "flip" in edit:
            data = bytearray(b64decode(holder[key]))
            data[edit["flip"]] ^= 1
            holder[key] = b64encode(data).decode()
        elif "join" in edit:
            old = holder[key]
            holder[key] = "".join(p if isinstance(p, str) else old[slice(*p)] for p in edit["join"])
        else:
            holder[key] = loaded(edit["set"])
    return result
