"""Key lists, and sealed requests and responses."""

from functools import partial

from fuzz.harness import Target, however_cut, no_error, pieces
from underseal_core.errors import DecryptionError
from underseal_core.ohttp import exchange, framing, hpke, keyconfig
from underseal_core.ohttp.keyconfig import GatewayKey

target = Target()

KEYS = {n: GatewayKey.from_private_bytes(n, kem, b"k" * 32) for n, kem in enumerate(hpke.KEMS)}
CONFIGS = [key.config for key in KEYS.values()]
TEXT = b"what was sealed"
LIMIT = 20_000


def opened(opener, pieces):
    return b"".join(map(opener.feed, pieces)) + opener.finish()


@target.parser(lambda: [keyconfig.encode_list(CONFIGS[:n]) for n in (1, 2, 3)])
def key_list(data):
    configs = keyconfig.decode_list(data)
    if configs:
        with no_error():
            assert keyconfig.decode_list(keyconfig.encode_list(configs)) == configs
        exchange.ClientRequest(configs[-1], chunked=True).seal(TEXT, final=True)


def sealed(sealer, chunked):
    if not chunked:
        return sealer.seal(TEXT, final=True)
    return sealer.seal_frames(TEXT[:-3], 5) + sealer.seal(TEXT[-3:], final=True)


def requests(chunked):
    return [sealed(exchange.ClientRequest(config, chunked=chunked), chunked) for config in CONFIGS]


@target.parser(lambda: requests(False))
def whole_request(data, chunked=False):
    server = exchange.ServerRequest(KEYS, chunked=chunked, limit=LIMIT)
    assert opened(server, pieces(data)) == TEXT


@target.parser(lambda: requests(True))
def chunked_request(data):
    whole_request(data, chunked=True)


@target.parser(lambda: [b"", b"\0\x20\x01", b"\0\0\0\x01\x20\x11"])
def response(changes):
    """Each response has its own key, so the input is a mask over a real one."""
    chunked = len(changes) % 2 == 0
    client = exchange.ClientRequest(CONFIGS[0], chunked=chunked)
    server = exchange.ServerRequest(KEYS, chunked=chunked, limit=LIMIT)
    opened(server, [client.seal(b"", final=True)])
    real = sealed(server.response(), chunked)
    size = max(len(real), len(changes))
    changed = (int.from_bytes(real, "little") ^ int.from_bytes(changes, "little")).to_bytes(
        size, "little"
    )
    assert opened(client.response(LIMIT), pieces(changed)) == TEXT


# No fuzzer can forge a tag. With a cipher that only appends one, it gets to all of the framing.
def seal_plainly(plaintext, aad):
    return plaintext + aad.ljust(hpke.TAG_SIZE, b"\0")


def open_plainly(ciphertext, aad):
    if ciphertext[-hpke.TAG_SIZE] != seal_plainly(b"", aad)[0]:
        raise DecryptionError("wrong tag")
    return bytes(ciphertext[: -hpke.TAG_SIZE])


class PlainOpener(framing.Opener):
    def _start(self, data):
        return (open_plainly, 4) if len(data) >= 4 else None


def plain_sealer(chunked):
    return framing.Sealer(b"head", seal_plainly, chunked=chunked)


def open_frames(chunked, pieces):
    return opened(PlainOpener(chunked=chunked, limit=LIMIT), pieces)


@target.parser(lambda: [sealed(plain_sealer(False), False)])
def whole_framing(data):
    however_cut(partial(open_frames, False), data)


def long_chunks():
    return plain_sealer(True).seal(bytes(framing.MAX_CHUNK + 1), final=True)


@target.parser(lambda: [sealed(plain_sealer(True), True), long_chunks()])
def chunked_framing(data):
    plaintext = however_cut(partial(open_frames, True), data)
    with no_error():
        assert open_frames(True, [plain_sealer(True).seal(plaintext, final=True)]) == plaintext
