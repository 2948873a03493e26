"""npm's ohttp-ts as a client and as a gateway. `make interop` installs it.

Both block, so an asynchronous test calls them through `asyncio.to_thread`.
"""

import contextlib
import json
import subprocess
from base64 import b64decode, b64encode
from typing import NamedTuple

from support.data import ROOT
from underseal_core.ohttp import hpke

SCRIPTS = ROOT / ".cache" / "node"


class PeerError(Exception):
    """ohttp-ts refused, or was refused in the clear."""


class Gateway(NamedTuple):
    url: str
    keys: bytes


class Answer:
    def __init__(self, events):
        head = next(events)
        self.status, self.headers = head["status"], head["headers"]
        # Each is given as soon as ohttp-ts has opened it.
        self.pieces = (b64decode(event["piece"]) for event in events)

    def read(self):
        return b"".join(self.pieces)


class Client:
    """Makes one call at a time: read an answer to its end before the next."""

    def __init__(self, process):
        self._process = process

    def call(
        self,
        keys,
        url,
        target,
        body=b"",
        *,
        chunked,
        kem=hpke.X25519,
        aead=hpke.AES_128_GCM,
        method="POST",
        headers=(),
    ):
        """Seal a request for `target` to one of `keys`, and post it to `url`."""
        call = {
            "keys": b64encode(keys).decode(),
            "url": url,
            "chunked": chunked,
            "kem": kem,
            "aead": aead,
            "method": method,
            "target": target,
            "headers": dict(headers),
            "body": b64encode(body).decode(),
        }
        print(json.dumps(call), file=self._process.stdin, flush=True)
        return Answer(self._events())

    def _events(self):
        while "end" not in (event := json.loads(self._process.stdout.readline())):
            if "error" in event:
                raise PeerError(event["error"])
            yield event


@contextlib.contextmanager
def _node(script):
    assert (SCRIPTS / "installed").exists(), "run `make .cache/node/installed`"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", SCRIPTS / script], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def client():
    with _node("client.mjs") as process:
        yield Client(process)


@contextlib.contextmanager
def gateway():
    """It has a key for each KEM, with every AEAD. gateway.mjs says how it answers."""
    with _node("gateway.mjs") as process:
        ready = json.loads(process.stdout.readline())
        yield Gateway(f"http://127.0.0.1:{ready['port']}", b64decode(ready["keys"]))
