"""What stays near a party: a browser's fields, a backend's small documents, and stored state."""

import json
import tempfile
from contextlib import suppress
from functools import cache
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from fuzz.harness import Target, join, loop, split
from support.tlog import NOW, TRUST, MemoryLog
from underseal._cli.proxy import access
from underseal._state.history import History
from underseal._state.wallet import Wallet
from underseal_core.protocol.gateway_config import ModelConfig
from underseal_core.protocol.manifest import Manifest
from underseal_core.protocol.token_keys import TokenKey, TokenKeys
from underseal_core.schema import digest
from underseal_core.tokens import type2
from underseal_core.verify import log as head
from underseal_gateway.backends.failure import Failed
from underseal_gateway.backends.remote import listing
from underseal_net.fetch import Fetched
from underseal_net.remote import secretvm
from underseal_net.storage import record_file

target = Target(access)


@target.parser(
    lambda: [join(b"localhost:8787", b"http://localhost:8787"), b"[::1]:80", b"127.0.0.1"]
)
def host_and_origin(data):
    host, origin = (part.decode("latin-1") for part in split(data, 2))
    access.Access().require_known_site({"host": host, **({"origin": origin} if origin else {})})
    name = urlsplit(f"http://{host}").hostname
    assert name == "localhost" or ip_address(name).is_loopback
    assert not origin or urlsplit(origin).netloc == host.lower()


class _Serving(secretvm.AttestServer):
    async def _get(self, path):
        return self.cpu


@target.parser(lambda: [b"{}", b'{"dstack_app_id": "%b", "other": [1]}' % (b"aB" * 20)])
def info(data):
    server = _Serving(None, Fetched(200, {}, None, data), b"", "spki", b"")
    assert len(loop().run_until_complete(server.app_id())) in (0, 20)


WEIGHTS = digest(b"weights")
MODELS = [ModelConfig(kind, "https://m.test", WEIGHTS, kind) for kind in ("vllm", "ollama")]
LISTED = {"data": [{"id": "vllm"}], "models": [{"name": "ollama:latest", "digest": WEIGHTS}]}


@target.parser(lambda: [json.dumps(LISTED).encode()])
def models(data):
    async def get(path):
        return data

    with suppress(Failed):
        missing = loop().run_until_complete(listing.missing(SimpleNamespace(get=get), MODELS))
        text = json.dumps(json.loads(data.decode(errors="replace"), parse_int=str))
        assert "vllm" in missing or '"vllm"' in text
        assert "ollama" in missing or WEIGHTS in text


@cache
def folder():
    return tempfile.TemporaryDirectory(prefix="underseal-fuzz-")


def written(file, body):
    """With a good checksum, or no changed input would get further."""
    file.path.parent.mkdir(exist_ok=True)
    file.path.write_bytes(record_file._with_checksum(body))


def body_of(file):
    return file.path.read_bytes().partition(b"\n")[0]


@cache
def verified(size):
    log = MemoryLog([Manifest(2).encode()[0]] * size)
    return head.verify(log.stapled({"a": NOW, "b": NOW}), TRUST, NOW)


def history():
    return History(TRUST, Path(folder().name))


def saved_histories():
    history()._file.path.unlink(missing_ok=True)
    history().observe(verified(3), {})
    return [body_of(history()._file)]


@target.parser(saved_histories)
def saved_history(data):
    written(history()._file, data)
    history().observe(verified(2), {})


KEYS = TokenKeys(b"challenge", (TokenKey(b"key", NOW),))


def wallet():
    return Wallet(Path(folder().name), KEYS, lambda: NOW)


def saved_wallets():
    wallet()._file.path.unlink(missing_ok=True)
    wallet().finish(KEYS.keys[0], [bytes(type2.TOKEN_SIZE)])
    return [body_of(wallet()._file)]


@target.parser(saved_wallets)
def saved_wallet(data):
    written(wallet()._file, data)
    assert wallet().balance() <= len(data) // type2.TOKEN_SIZE
