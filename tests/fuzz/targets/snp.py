"""SEV-SNP: reports, certificates and revocation lists."""

from functools import cache

from msgspec.structs import replace

from fuzz.harness import Target, public
from fuzz.simulated import factory, vm
from support.evidence import NOW, REPORT_DATA
from underseal_core.attestation import pki, snp, snp_report
from underseal_core.workload.secretvm import matching
from underseal_sandbox.hardware import amd

target = Target()


@cache
def good():
    return factory().staple(vm("snp").quote(REPORT_DATA), NOW)


def verify(**changes):
    return snp.verify(replace(good(), **changes), factory().policy, factory().roots, NOW)


def only_the_truth(**changes):
    machine = verify(**changes)
    assert machine.report_data == REPORT_DATA
    assert (machine.hardware_id, machine.measurements) == (
        vm("snp").hardware_id,
        vm("snp").measurements,
    )


@target.parser(lambda: [good().raw, *public("attestation/snp/*.bin")])
def report(data):
    view = snp_report.parse(data)
    view.vcek_path(view.product or "Milan")
    only_the_truth(raw=data)


@target.parser(lambda: [good().raw[: snp_report.SIGNED]])
def signed_report(data):
    body = data[: snp_report.SIGNED].ljust(snp_report.SIGNED, b"\0")
    machine = verify(raw=amd.signed_report(vm("snp").key, body))
    assert not snp_report.parse(body.ljust(snp_report.SIZE)).guest_policy & snp.DEBUG
    matching.match(machine, [vm("snp").image], "0" * 64)


@target.parser(lambda: [good().vcek, *public("attestation/snp/*.der")])
def vcek(data):
    snp.read_vcek(pki.load(data, "the VCEK"), "Genoa")
    only_the_truth(vcek=data)


@target.parser(lambda: [good().ask])
def ask(data):
    only_the_truth(ask=data)


@target.parser(lambda: [good().ark])
def ark(data):
    only_the_truth(ark=data)


@target.parser(lambda: [good().crl])
def revocation_list(data):
    only_the_truth(crl=data)
