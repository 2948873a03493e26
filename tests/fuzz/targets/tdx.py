"""TDX: the quote service's reply, quotes, Intel's collateral and an attest server's /cpu."""

import base64
import json
import struct
from functools import cache

from fuzz.harness import Target, public
from fuzz.simulated import factory, vm
from support.evidence import NOW, REPORT_DATA
from underseal_core.attestation import tdx
from underseal_core.attestation.types import TdxQuote
from underseal_gateway.evidence.providers import tdx_guest
from underseal_net.remote import secretvm

target = Target()


@cache
def good():
    return factory().staple(vm("tdx").quote(REPORT_DATA), NOW)


def verify(stapled):
    machine = tdx.verify(stapled, factory().policy, factory().roots, NOW)
    assert machine.report_data == REPORT_DATA
    assert (machine.hardware_id, machine.measurements) == (
        vm("tdx").hardware_id,
        vm("tdx").measurements,
    )


@target.parser(lambda: [good().raw, *public("attestation/tdx/*.bin")])
def quote(data):
    verify(TdxQuote(data, good().collateral))


def collaterals():
    yield good().collateral.encode()
    yield json.dumps(
        json.loads(good().collateral) | {"pck_certificate_chain": vm("tdx").key.chain.decode()}
    ).encode()


@target.parser(collaterals)
def collateral(data):
    verify(TdxQuote(good().raw, data.decode(errors="replace")))


@target.parser(lambda: [struct.pack("<HHIIIII", 1, 0, 1, 31, 0, 2, 5) + b"idquote"])
def quote_service_reply(data):
    # The length before it is checked on the socket, and is never below a header's.
    message = data.ljust(24, b"\0")
    assert message.endswith(tdx_guest._quote_in(message))


@target.parser(lambda: [good().raw.hex().encode(), base64.b64encode(vm("snp").quote(REPORT_DATA))])
def cpu_document(data):
    raw, report_data = secretvm.decode_quote(data)
    assert len(report_data) == 64
    assert report_data in raw
