"""Verifies a tiled log with tlog-scales, and prints its size: scales_check.py FOLDER VKEY..."""

import hashlib
import sys

from tlog_scales import backend, reader, signing

folder, *vkeys = sys.argv[1:]
log = reader.TilesReader(backend.make_backend(folder))
checkpoint = log.get_checkpoint()
for vkey in vkeys:
    checkpoint.verify(signing.Vkey.from_string(vkey))
assert log.calculate_root_hash() == checkpoint.root_hash
for index in range(checkpoint.size):
    leaf = hashlib.sha256(b"\0" + log.get_entry(index)).digest()
    log.get_inclusion_proof(index, checkpoint.size).check(leaf, checkpoint.root_hash)
print(checkpoint.size)
