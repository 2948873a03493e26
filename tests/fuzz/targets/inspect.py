"""The files that `inspect` reads: evidence in any encoding, registries and compose pages."""

import base64
import html
import json
import tempfile
from functools import cache
from pathlib import Path

import msgspec

from fuzz.harness import SEPARATOR, Target, join, printable_errors
from fuzz.simulated import factory, vm
from support.evidence import COMPOSE, NOW, REPORT_DATA
from underseal._cli.inspect import reading, saved
from underseal._cli.inspect.expected import Expected
from underseal_core.workload.secretvm import matching, registry

target = Target()

directory = cache(tempfile.TemporaryDirectory)


def pem(der, label="CERTIFICATE"):
    body = base64.encodebytes(der).decode()
    return f"-----BEGIN {label}-----\n{body}-----END {label}-----\n".encode()


def saved_files():
    tdx, snp = (factory().staple(vm(name).quote(REPORT_DATA), NOW) for name in ("tdx", "snp"))
    document = factory().gpu_document(REPORT_DATA[32:])
    yield tdx.raw
    yield join(tdx.raw.hex().encode(), tdx.collateral.encode())
    yield base64.b64encode(snp.raw)
    yield join(snp.raw, snp.vcek, pem(snp.ask) + pem(snp.ark), pem(snp.crl, "X509 CRL"))
    yield document
    yield join(factory().nras(document, NOW), factory().jwks(NOW))


@target.parser(saved_files)
@printable_errors()
def evidence(data):
    paths = []
    for number, content in enumerate(data.split(SEPARATOR, 4)):
        paths.append(Path(directory().name, str(number)))
        paths[-1].write_bytes(content)
    found = saved.verify(reading.load(paths[0], paths[1:]), Expected(), NOW, factory().roots)
    assert all(check.detail.isprintable() for check in found.checks)
    assert all(claim.isprintable() for claim in found.claims.values())
    json.dumps(found.as_dict())


def registries():
    row = msgspec.structs.asdict(vm("tdx").image)
    yield f"{','.join(row)}\r\n{','.join(row.values())}\r\n".encode()
    yield msgspec.json.encode([msgspec.to_builtins(vm("snp").image) | {"vcpu_type": "EPYC"}])


@target.parser(registries)
@printable_errors()
def images(data):
    found = registry.parse(data, "registry")[:2]
    for platform in ("tdx", "snp"):
        matching.match_measurements(vm(platform).measurements, found, "0" * 64)


def page(compose):
    text = html.escape(compose.decode("latin-1"), quote=False).encode("latin-1")
    return b"<!DOCTYPE html><body><pre>%b&#8203;</pre></body>" % text


@target.parser(lambda: [COMPOSE, page(b"a: '<&lt;>'\n")])
def compose_page(data):
    assert matching.compose_candidates(data)[0] == data
    assert matching.compose_candidates(page(data))[1] == data
