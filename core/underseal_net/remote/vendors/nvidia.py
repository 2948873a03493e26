"""GPU tokens from NVIDIA's Remote Attestation Service (NRAS)."""

import json
from functools import partial
from hashlib import sha256
from math import inf

from underseal_core.attestation import nvidia, pki
from underseal_core.attestation.types import GpuToken
from underseal_core.schema import to_json
from underseal_net.remote.vendors.cache import Cache, Dated
from underseal_net.remote.vendors.http import Vendor

_CLAIMS_VERSION = "3.0"
# NRAS also says no when a service that it depends on is down, so it is asked again soon.
_NEGATIVE_USE = 60


class NvidiaNras:
    def __init__(self, vendor: Vendor, nras: str, cache: Cache) -> None:
        self._vendor = vendor
        self._nras = nras
        self._cache = cache

    async def token(self, gpu_document: bytes) -> GpuToken:
        nonce = nvidia.evidence_nonce(gpu_document)
        key = "nras", sha256(gpu_document).digest()
        return await self._cache.get(key, "a GPU token", partial(self._fetch, gpu_document, nonce))

    async def _fetch(self, gpu_document: bytes, nonce: bytes) -> Dated[GpuToken]:
        request = json.loads(gpu_document) | {"claims_version": _CLAIMS_VERSION}
        answer = await self._vendor.fetch(f"{self._nras}/v4/attest/gpu", to_json(request))
        # Signing keys last two days, so the key set is read anew after each token.
        jwks = await self._vendor.fetch(f"{self._nras}/.well-known/jwks.json")
        token = nvidia.token_from(answer.body, jwks.body)

        [chain] = token.chains.values()
        leaf, issuer = (pki.load(der, "a certificate of NVIDIA") for der in chain[:2])
        leaf.parsed.verify_directly_issued_by(issuer.parsed)
        overall = json.loads(answer.body)[0][1]
        claims = json.loads(nvidia.signed_payload(overall, leaf))
        if nvidia.claimed_nonce(answer.body) != nonce:
            raise ValueError("the verdict on other evidence")
        return Dated(
            token,
            max(claims["nbf"], leaf.not_before),
            min(claims["exp"], leaf.not_after, issuer.not_after),
            inf if claims["x-nvidia-overall-att-result"] is True else _NEGATIVE_USE,
        )
