"""dstack's measurements: the real answers, and simulated boots that differ in one way each."""

import json

import pytest
from msgspec.structs import replace

from support.evidence import NOW, REPORT_DATA, factory, real
from underseal_core.attestation import quote
from underseal_core.attestation.types import Policy, TdxQuote
from underseal_core.errors import FormatError, VerificationError
from underseal_core.protocol.manifest import Release
from underseal_core.schema import digest, to_json
from underseal_core.workload.dstack import KIND, events, images
from underseal_core.workload.dstack.events import Event
from underseal_sandbox.hardware import Vm
from underseal_sandbox.hardware.dstack import DstackVm, boot_events, dstack_image

APP = b'{"name":"underseal"}'
IMAGE = dstack_image()


def release(compose_sha256=None, image=IMAGE, gpu=False):
    return Release("r", compose_sha256 or digest(APP), (image,), (), "", (), gpu, NOW, "dstack")


def machine_of(vm):
    stapled = factory().staple(vm.quote(REPORT_DATA), NOW)
    return quote.verify(stapled, factory().policy, factory().roots, NOW)


def accept(booted, listed=None, claimed=None, image=IMAGE):
    machine = machine_of(DstackVm(factory(), "chip", booted, image))
    return KIND.accept(machine, listed or release(), to_json(claimed or booted))


def real_boot(name):
    """A real machine, with a release that lists its very registers and document."""
    answer = json.loads(real(f"dstack/getquote_{name}.json"))
    collateral = real("tdx/collateral_90c06f_2026-06-29.json").decode()
    machine = quote.verify(
        TdxQuote(bytes.fromhex(answer["quote"]), collateral), Policy(), None, NOW
    )
    booted = events.of_rtmr3(events.read_log(answer["event_log"]))
    m = machine.measurements
    image = replace(IMAGE, mrtd=m.mrtd, rtmr0=m.rtmr0, rtmr1=m.rtmr1, rtmr2=m.rtmr2)
    return machine, release(booted[2].payload.hex(), image), booted


@pytest.mark.parametrize("name", ["kms", "gpu"])
def test_a_real_boot_replays_and_is_refused_for_its_kept_disk(name):
    machine, listed, booted = real_boot(name)
    assert KIND.matches(machine, listed, to_json(booted))
    with pytest.raises(VerificationError, match="disk key outlives a boot"):
        KIND.accept(machine, listed, to_json(booted))


@pytest.mark.parametrize("name", ["kms", "gpu"])
def test_a_real_machine_cannot_claim_the_boot_that_a_release_asks_for(name):
    machine, listed, booted = real_boot(name)
    for claimed in (events.expected(listed.compose_sha256), booted[:-1], booted[1:], ()):
        assert not KIND.matches(machine, listed, to_json(claimed))


def test_the_register_of_a_known_document():
    assert events.replay(events.expected(digest(b"{}"))) == (
        "9234ed345ec739f31399a01e8c6c75a8f98fa92188265d9d469e0fea2bd8953f"
        "de15126c4ed48f9bfbf5adf1ae04fed0"
    )


@pytest.mark.parametrize("gpu", [False, True])
def test_the_expected_boot_passes_only_for_a_release_that_agrees_on_gpus(gpu):
    assert accept(boot_events(APP, gpu=gpu), release(gpu=gpu)) == IMAGE
    with pytest.raises(VerificationError, match="gpu-attestation" if gpu else "attested none"):
        accept(boot_events(APP, gpu=gpu), release(gpu=not gpu))


@pytest.mark.parametrize("at", range(10))
def test_no_event_may_change_go_missing_or_have_another_before_it(at):
    good = boot_events(APP, gpu=False)
    for changed in (
        [replace(good[at], payload=good[at].payload + b"x")],
        [replace(good[at], name="other")],
        [],
        [Event("init-script-hash", bytes(32)), good[at]],
        [good[at], good[at]],
    ):
        with pytest.raises(VerificationError):
            accept([*good[:at], *changed, *good[at + 1 :]])


def test_a_workload_cannot_add_the_gpu_event_itself():
    good = boot_events(APP, gpu=False)
    with pytest.raises(VerificationError, match="attested none"):
        accept([*good, Event(events.GPU, b"{}")], release(gpu=True))


def test_the_events_must_be_those_of_the_quote():
    with pytest.raises(VerificationError, match="not of this release"):
        accept(boot_events(APP, gpu=False, kept_disk=True), claimed=boot_events(APP, gpu=False))


@pytest.mark.parametrize("register", ["mrtd", "rtmr0", "rtmr1", "rtmr2"])
def test_each_boot_register_is_pinned(register):
    with pytest.raises(VerificationError, match="not of this release"):
        accept(boot_events(APP, gpu=False), image=replace(IMAGE, **{register: "0" * 96}))


@pytest.mark.parametrize("version", ["0.5.16", "0.6.3", "0.6.4-rc1", "0.7", "dev"])
def test_an_old_or_unfinished_image_is_refused_even_if_it_is_published(version):
    with pytest.raises(VerificationError, match="lacks fixes"):
        accept(boot_events(APP, gpu=False), release(image=replace(IMAGE, version=version)))
    assert all(map(images.is_recent, ["0.6.4", "0.6.10", "0.10.0", "1.0.0"]))


@pytest.mark.parametrize("boot", [b"", b"{}", b"[1]", b'[["a","!"]]', b"[" * 9000])
def test_a_malformed_claim_matches_nothing(boot):
    machine = machine_of(DstackVm(factory(), "chip", boot_events(APP, gpu=False), IMAGE))
    assert not KIND.matches(machine, release(), boot)


def test_sev_snp_matches_nothing():
    machine = machine_of(Vm(factory(), "snp", "chip", APP))
    assert not KIND.matches(machine, release(), to_json(boot_events(APP, gpu=False)))


@pytest.mark.parametrize("log", ["", "{}", '[{"imr":3,"event_payload":"x"}]', '["\ud83d"]'])
def test_a_malformed_log_is_a_format_error(log):
    with pytest.raises(FormatError, match="event log"):
        events.of_rtmr3(events.read_log(log))
