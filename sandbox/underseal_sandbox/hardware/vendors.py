"""Intel's PCS, AMD's KDS and NVIDIA's NRAS on one origin, under their real paths and formats."""

import re
import time
from collections.abc import Awaitable, Callable
from urllib.parse import quote

import msgspec
from aiohttp import web

from underseal_core.attestation.snp_report import KDS_NAMES, TCB_LAYOUT
from underseal_core.attestation.types import SnpTcb
from underseal_core.attestation.untrusted import read_json
from underseal_core.errors import FormatError
from underseal_sandbox.hardware.factory import Factory
from underseal_sandbox.hardware.intel import FMSPC


class _NrasOptions(msgspec.Struct):
    claims_version: str = "3.0"


def handler(
    factory: Factory, clock: Callable[[], float] = time.time
) -> Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]:
    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        now = int(clock())
        try:
            if (request.method, request.path) == ("POST", "/v4/attest/gpu"):
                return _nras(factory, await request.read(), now)
            if request.method != "GET":
                return web.Response(status=405)
            if request.path == "/.well-known/jwks.json":
                return web.Response(body=factory.jwks(now), content_type="application/json")
            if request.path.startswith("/vcek/"):
                return _kds(factory, request, now)
            return _pcs(factory, request, now)
        except (FormatError, KeyError, ValueError):
            return web.Response(status=400)

    return handle


def _pcs(factory: Factory, request: web.BaseRequest, now: int) -> web.Response:
    collateral = factory.intel.collateral(now)

    def chain(header: str, part: str) -> dict[str, str]:
        return {header: quote(collateral[f"{part}_issuer_chain"], safe="")}

    def signed(key: str, part: str, header: str) -> web.Response:
        body = f'{{"{key}":{collateral[part]},"signature":"{collateral[f"{part}_signature"]}"}}'
        return web.Response(
            body=body.encode(), content_type="application/json", headers=chain(header, part)
        )

    match request.path:
        case "/tdx/certification/v4/tcb" if request.query["fmspc"].lower() == FMSPC:
            return signed("tcbInfo", "tcb_info", "TCB-Info-Issuer-Chain")
        case "/tdx/certification/v4/qe/identity":
            return signed("enclaveIdentity", "qe_identity", "SGX-Enclave-Identity-Issuer-Chain")
        case "/sgx/certification/v4/pckcrl" if request.query["ca"] == "platform":
            if request.query["encoding"] != "der":
                raise ValueError("only DER is simulated")
            return web.Response(
                body=bytes.fromhex(collateral["pck_crl"]),
                content_type="application/pkix-crl",
                headers=chain("SGX-PCK-CRL-Issuer-Chain", "pck_crl"),
            )
        case "/IntelSGXRootCA.der":  # The root's CRL, despite the name.
            return web.Response(body=bytes.fromhex(collateral["root_ca_crl"]))
    return web.Response(status=404)


def _kds(factory: Factory, request: web.BaseRequest, now: int) -> web.Response:
    amd = factory.amd
    name = request.path.removeprefix(f"/vcek/v1/{amd.product}/")
    if name == "cert_chain":
        return web.Response(body=amd.ask.chain, content_type="application/x-pem-file")
    if name == "crl":
        return web.Response(body=amd.crl(now), content_type="application/pkix-crl")
    if not re.fullmatch("[0-9a-fA-F]{16}" if amd.product == "Turin" else "[0-9a-fA-F]{128}", name):
        return web.Response(status=404)
    tcb = SnpTcb(**{part: int(request.query[KDS_NAMES[part]]) for part in TCB_LAYOUT[amd.product]})
    vcek = amd.vcek(bytes.fromhex(name), tcb)
    return web.Response(body=vcek.der, content_type="application/pkix-cert")


def _nras(factory: Factory, body: bytes, now: int) -> web.Response:
    version = read_json(body, _NrasOptions, "the request").claims_version
    if version not in ("2.0", "3.0"):
        raise ValueError("only claims 2.0 and 3.0 are simulated")
    answer = factory.nras(body, now, claims_version=version)
    return web.Response(body=answer, content_type="application/json")
