import time

import pytest
from msgspec.structs import replace

from support.backends import expected, factory, machine
from underseal_core.attestation import nvidia
from underseal_core.errors import VerificationError
from underseal_core.protocol.evidence import BackendEvidence
from underseal_core.verify import backend
from underseal_sandbox.hardware import Factory

NOW = int(time.time())
NONCE = bytes(range(1, 33))


def token(nonce=NONCE, good=True):
    response = factory().nras(factory().gpu_document(nonce, good=good), NOW)
    return nvidia.token_from(response, factory().jwks(NOW))


def evidence(vm=None, nonce=NONCE, **stapling):
    vm = vm or machine()
    stapled = factory().staple(vm.quote(b"k" * 32 + nonce), NOW, **stapling)
    return BackendEvidence(stapled, vm.app_id, token(nonce))


def verify(stapled, now=NOW, **options):
    wanted = expected("tdx" if hasattr(stapled.boot_quote, "collateral") else "snp", **options)
    return backend.verify(stapled, wanted, factory().policy, factory().roots, now)


def failed_check(stapled, **options):
    with pytest.raises(VerificationError) as caught:
        verify(stapled, **options)
    return caught.value.check


@pytest.mark.parametrize("platform", ["tdx", "snp"])
def test_it_expires_with_the_first_of_its_parts(platform):
    vm = machine(platform)
    found = verify(evidence(vm))
    assert (found.machine.hardware_id, found.image) == (vm.hardware_id, vm.image)
    assert (found.gpus.count, found.expires) == (1, NOW + 3600)
    assert verify(evidence(vm, lifetime=100)).expires == NOW + 100


def test_faults_of_the_machine_fail_the_backend_check():
    sound = evidence()
    for stapled in (
        evidence(machine(debug=True)),
        evidence(revoked=True),
        evidence(machine(compose=b"other")),
        evidence(machine(image=Factory.image("tdx", dev=True))),
        replace(sound, boot=b"a" * 20),
        replace(sound, boot_quote=replace(sound.boot_quote, raw=b"short")),
    ):
        assert failed_check(stapled) == "backend"


@pytest.mark.parametrize("required", [True, False])
def test_faults_of_a_gpu_that_the_quote_binds_fail_the_gpu_check(required):
    sound = evidence()
    garbled = replace(sound.token, response=b"[")
    for other in (None, garbled, token(good=False), token(NONCE[:31] + b"\xff")):
        assert failed_check(replace(sound, token=other), gpu=required) == "gpu"
    assert failed_check(sound, now=NOW + 3601, gpu=required) == "gpu"


def test_a_machine_without_a_gpu_cannot_borrow_one():
    borrowed = evidence(nonce=bytes(32))
    assert failed_check(borrowed) == "gpu"
    assert verify(borrowed, gpu=False).gpus is None


@pytest.mark.parametrize("required", [True, False])
def test_a_quote_for_the_key_service_is_no_boot_quote(required):
    assert failed_check(evidence(nonce=b"the id of the VM" + bytes(16)), gpu=required) == "gpu"
