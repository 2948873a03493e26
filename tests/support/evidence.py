"""Real evidence, and one simulated factory for all tests of attestation."""

import base64
from functools import cache

from support.data import data_bytes
from underseal_core.attestation import pki
from underseal_core.attestation.types import SnpQuote, TdxQuote
from underseal_core.workload.secretvm import registry
from underseal_sandbox.hardware import Factory

NOW = 1782864000  # 2026-07-01, when most of the real collateral was current.
REPORT_DATA = bytes(range(64))
COMPOSE = b"services: {}\n"


_generate = cache(Factory.generate)


def factory(product="Genoa"):
    return _generate(product)


def real(name):
    return data_bytes(f"attestation/{name}")


def real_raw(name):
    data = real(name)
    if name.endswith(".hex"):
        return bytes.fromhex(data.decode())
    return base64.b64decode(data) if name.endswith(".b64") else data


def real_tdx(name, collateral="b0c06f_2026-06-29"):
    return TdxQuote(real_raw(name), real(f"tdx/collateral_{collateral}.json").decode())


def real_snp(report="genoa_a", vcek="genoa", chain="genoa"):
    ask, ark = pki.from_pem(real(f"snp/ask_ark_{chain}.pem"), "the chain")
    return SnpQuote(real(f"snp/{report}_report.bin"), real(f"snp/{vcek}_vcek.der"), ask, ark, None)


def real_registry(name):
    return registry.parse(real(f"secretvm/registry_{name}"), name)


def flip(data, at):
    """Changes one bit of a byte, another one at each offset."""
    return data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]


def patch(data, at, value):
    return data[:at] + value + data[at + len(value) :]
