"""Evidence on the wire: MessagePack, compressed, with what all nodes share set apart.

Each shared field holds the digest of its content, and the contents travel once each, as `parts`.
A brief parcel leaves them out. Digests only find the bytes: the checks judge those as ever.
"""

import zlib
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from underseal_core.attestation.types import GpuToken, Quote, SnpQuote, TdxQuote
from underseal_core.errors import FormatError, TooLarge
from underseal_core.protocol.compression import inflate
from underseal_core.protocol.constants import MAX_EVIDENCE
from underseal_core.protocol.evidence import BackendEvidence, Evidence, GpuEvidence
from underseal_core.schema import Record, digest

Parts = Mapping[str, bytes]  # By digest.
_Swap = Callable[[bytes], bytes]


class Parcel(Record):
    parts: Annotated[tuple[bytes, ...], msgspec.Meta(max_length=1024)]  # Each costs a digest.
    evidence: Evidence


class MissingPart(FormatError):
    pass


def pack(evidence: Evidence, *, brief: bool = False) -> bytes:
    parts: dict[bytes, bytes] = {}

    def set_apart(part: bytes) -> bytes:
        parts[name := digest(part).encode()] = part
        return name

    named = _swapped(evidence, set_apart)
    plain = msgspec.msgpack.encode(Parcel(() if brief else tuple(parts.values()), named))
    own = len(msgspec.msgpack.encode(evidence.nonce))
    start, primed = _compressed(plain[:-own])
    stream = primed.copy()
    return b"".join((start, stream.compress(plain[-own:]), stream.flush()))


@lru_cache(maxsize=2)
def _compressed(common: bytes) -> tuple[bytes, Any]:
    """Compresses what a batch's parcels have in common, once for thousands of challenges."""
    stream = zlib.compressobj()
    return stream.compress(common) + stream.flush(zlib.Z_SYNC_FLUSH), stream


def unpack(data: bytes, held: Parts, spare: Quote | None = None) -> tuple[Evidence, Parts]:
    """Returns the evidence, made whole from its own parts or those `held`, and the parts used.

    A quote whose collateral is missing gets that of `spare`. No quote binds its collateral, and
    nodes that fetch it at different times get copies that differ only in dates and signatures.
    """
    try:
        parcel = msgspec.msgpack.decode(inflate(data, MAX_EVIDENCE, "the evidence"), type=Parcel)
        own, used, size = {digest(part): part for part in parcel.parts}, {}, 0

        def put_back(named: bytes) -> bytes:
            nonlocal size
            name = named.decode()
            part = own.get(name, held.get(name))
            if part is None:
                raise MissingPart("the evidence names a part that it does not hold")
            size += len(part)
            if size > MAX_EVIDENCE:  # One part can be named many times.
                raise TooLarge(f"the evidence names over {MAX_EVIDENCE:,} bytes of parts")
            used[name] = part
            return part

        return _swapped(parcel.evidence, put_back, spare), used
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # The parser's words could be the relay's.
        raise FormatError("the evidence is not in a known format") from None


def _swapped(evidence: Evidence, swap: _Swap, spare: Quote | None = None) -> Evidence:
    """Passes each shared field through `swap`."""
    log, gpu = evidence.log, evidence.gpu
    return replace(
        evidence,
        quote=_quote(evidence.quote, swap, spare),
        log=replace(
            log,
            manifest=swap(log.manifest),
            tiles={path: swap(tile) for path, tile in log.tiles.items()},
            roster=None if log.roster is None else swap(log.roster),
        ),
        gpu=gpu and GpuEvidence(_quote(gpu.boot_quote, swap, spare), _token(gpu.token, swap)),
        backends={
            model: BackendEvidence(
                _quote(each.boot_quote, swap, spare),
                each.boot,
                each.token and _token(each.token, swap),
            )
            for model, each in evidence.backends.items()
        },
    )


def _quote(quote: Quote, swap: _Swap, spare: Quote | None) -> Quote:
    try:
        if isinstance(quote, TdxQuote):
            return replace(quote, collateral=swap(quote.collateral.encode()).decode())
        crl = None if quote.crl is None else swap(quote.crl)
        return replace(quote, ask=swap(quote.ask), ark=swap(quote.ark), crl=crl)
    except MissingPart:
        if isinstance(quote, TdxQuote) and isinstance(spare, TdxQuote):
            return replace(spare, raw=quote.raw)
        if isinstance(quote, SnpQuote) and isinstance(spare, SnpQuote):
            return replace(spare, raw=quote.raw, vcek=quote.vcek)
        raise


def _token(token: GpuToken, swap: _Swap) -> GpuToken:
    # NVIDIA has many signing keys at once, so only their issuers are shared.
    chains = {kid: (*chain[:1], *map(swap, chain[1:])) for kid, chain in token.chains.items()}
    return replace(token, chains=chains)
