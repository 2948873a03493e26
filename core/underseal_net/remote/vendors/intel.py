"""TDX collateral from Intel's Provisioning Certification Service (PCS), version 4."""

import json
from datetime import datetime
from functools import partial
from urllib.parse import unquote

import msgspec
from cryptography.hazmat.primitives.asymmetric.ec import ECDSA
from cryptography.hazmat.primitives.asymmetric.utils import encode_dss_signature
from cryptography.hazmat.primitives.hashes import SHA256

from underseal_core.attestation import pki, tdx
from underseal_net.fetch import Fetched
from underseal_net.remote.vendors.cache import Cache, Dated
from underseal_net.remote.vendors.crl import dated_crl
from underseal_net.remote.vendors.http import Vendor


class _About(msgspec.Struct, rename="camel"):
    id: str
    issue_date: datetime
    next_update: datetime
    fmspc: str = ""


class IntelPcs:
    def __init__(self, vendor: Vendor, pcs: str, certificates: str, cache: Cache) -> None:
        self._vendor = vendor
        self._pcs = pcs
        self._root_crl = f"{certificates}/IntelSGXRootCA.der"  # A CRL, despite its name.
        self._cache = cache

    async def collateral(self, quote: tdx.UnverifiedQuote) -> str:
        """Returns the collateral for a quote, in dcap-qvl's JSON form."""
        fetch = partial(self._fetch, quote.fmspc, quote.ca)
        return await self._cache.get(("intel", quote.fmspc, quote.ca), "Intel's collateral", fetch)

    async def _fetch(self, fmspc: str, ca: str) -> Dated[str]:
        get, pcs = self._vendor.fetch, self._pcs
        tcb = await get(f"{pcs}/tdx/certification/v4/tcb?fmspc={fmspc}")
        identity = await get(f"{pcs}/tdx/certification/v4/qe/identity")
        pck_crl = await get(f"{pcs}/sgx/certification/v4/pckcrl?ca={ca}&encoding=der")
        root_crl = await get(self._root_crl)

        chains = {
            "tcb_info": unquote(tcb.headers["tcb-info-issuer-chain"]),
            "qe_identity": unquote(identity.headers["sgx-enclave-identity-issuer-chain"]),
            "pck_crl": unquote(pck_crl.headers["sgx-pck-crl-issuer-chain"]),
        }
        root = _load(chains["pck_crl"])[-1]
        signers = {name: _signer(chain, root) for name, chain in chains.items()}
        fields = {f"{name}_issuer_chain": chain for name, chain in chains.items()}
        fields |= {"pck_crl": pck_crl.body.hex(), "root_ca_crl": root_crl.body.hex()}
        crls = dated_crl(pck_crl.body, signers["pck_crl"]), dated_crl(root_crl.body, root)
        spans = [(crl.issued, crl.expires) for crl in crls]
        spans += [(each.not_before, each.not_after) for each in (root, *signers.values())]

        for name, answer, member, wanted in (
            ("tcb_info", tcb, "tcbInfo", ("TDX", fmspc)),
            ("qe_identity", identity, "enclaveIdentity", ("TD_QE", "")),
        ):
            fields[name], fields[f"{name}_signature"] = _signed(answer, member, signers[name])
            about = msgspec.json.decode(fields[name], type=_About)
            if (about.id, about.fmspc.lower()) != wanted:
                raise ValueError("not the document that was asked for")
            spans.append((about.issue_date.timestamp(), about.next_update.timestamp()))
        starts, ends = zip(*spans, strict=True)
        return Dated(json.dumps(fields), max(starts), min(ends))


def _load(pem: str) -> list[pki.Certificate]:
    role = "a certificate of Intel"
    return [pki.load(der, role) for der in pki.from_pem(pem.encode(), role)]


def _signer(chain: str, root: pki.Certificate) -> pki.Certificate:
    signer, _ = _load(chain)
    signer.parsed.verify_directly_issued_by(root.parsed)
    return signer


def _signed(answer: Fetched, member: str, signer: pki.Certificate) -> tuple[str, str]:
    """Checks a member's signature and returns both. The signed text is never encoded again."""
    members = msgspec.json.decode(answer.body, type=dict[str, msgspec.Raw])
    text = bytes(members[member])
    signature = bytes.fromhex(msgspec.json.decode(members["signature"], type=str))
    der = encode_dss_signature(int.from_bytes(signature[:32]), int.from_bytes(signature[32:]))
    signer.key.verify(der, text, ECDSA(SHA256()))  # type: ignore[union-attr, call-arg, arg-type]
    return text.decode(), signature.hex()
