import codecs
import html
import json
from dataclasses import replace
from hashlib import sha256
from itertools import islice

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.evidence import (
    COMPOSE,
    NOW,
    REPORT_DATA,
    factory,
    real,
    real_raw,
    real_registry,
    real_snp,
    real_tdx,
)
from underseal_core.attestation import quote, snp
from underseal_core.attestation.types import Policy
from underseal_core.errors import ConfigError, VerificationError
from underseal_core.schema import digest
from underseal_core.workload.secretvm import matching, measure, registry
from underseal_core.workload.secretvm.images import describe, is_production
from underseal_sandbox.hardware import Vm, image

APP_ID = bytes(range(20))
PLATFORMS = ("tdx", "snp")


def real_machine(name):
    return quote.verify(real_tdx(name), Policy(), None, NOW)


def compose(name):
    return digest(real(f"secretvm/{name}_compose.yaml"))


def machine(platform, compose=COMPOSE, **options):
    raw = Vm(factory(), platform, "a", compose, **options).quote(REPORT_DATA)
    return quote.verify(factory().staple(raw, NOW), factory().policy, factory().roots, NOW)


def page(file):
    text = html.escape(file, quote=False).replace("'", "&#39;").replace('"', "&#34;")
    return f"<!DOCTYPE html>\n<body><pre>{text}&#8203;</pre><script>0</script></body>".encode()


def test_the_row_that_replays_names_the_image():
    small, rows = real_machine("secretvm/tdx_small_quote.hex"), real_registry("tdx.csv")
    booted = [r for r in rows if matching.match(small, [r], "0" * 64).result != "not_authentic"]
    assert len(booted) == 4
    assert small.measurements.rtmr3.startswith("542733230d9c7556")
    for order in (rows, rows[::-1]):
        found = matching.require(small, order, compose("tdx_small"), b"", "release")
        assert describe(found) == "small, prod, v0.0.25"


@pytest.mark.parametrize(
    ("name", "result"),
    [
        ("secretvm/tdx_gpu_quote.hex", "authentic_mismatch"),
        ("tdx/quote_v4_uptodate.bin", "not_authentic"),
    ],
)
def test_real_tdx_machines_that_do_not_match(name, result):
    arguments = (real_machine(name), real_registry("tdx.csv"), compose("tdx_small"), b"")
    assert matching.match(*arguments) == matching.Match(result, None)
    with pytest.raises(VerificationError, match=result) as caught:
        matching.require(*arguments, "backend")
    assert caught.value.check == "backend"


@pytest.mark.parametrize("register", ["mrtd", "rtmr0", "rtmr1", "rtmr2"])
def test_every_boot_register_counts(register):
    other = msgspec.structs.replace(image("tdx"), **{register: "0" * 96})
    assert matching.match(machine("tdx"), [other], digest(COMPOSE)).result == "not_authentic"


@pytest.mark.parametrize(
    ("app_id", "rootfs", "rtmr3"),
    [
        (
            "6c4ed58ae19edcc3b90a7d7bd9087aee951d1ecc",
            "6a441f52179d66d4",
            "bd88eccd83e76e65edc863ad",
        ),
        (
            "020e04828a82f7e5466c47279120e1a8d087848a",
            "b28b457b468cd058",
            "7f3c3d4872dcea04729f5157",
        ),
    ],
)
def test_real_values_of_the_dstack_scheme(app_id, rootfs, rtmr3):
    row = next(row for row in real_registry("tdx.csv") if row.rootfs_data.startswith(rootfs))
    assert measure.rtmr3(row, compose("dstack"), bytes.fromhex(app_id)).startswith(rtmr3)


def test_an_app_id_is_proven_only_by_a_tdx_replay():
    def match(platform, real_id, claimed):
        measured = machine(platform, app_id=real_id)
        found = matching.match(measured, [image(platform)], digest(COMPOSE), claimed)
        return found.result, found.app_id

    assert match("tdx", APP_ID, APP_ID) == ("authentic_match", APP_ID)
    for real_id, claimed in ((APP_ID, b""), (APP_ID, bytes(20)), (b"", APP_ID)):
        assert match("tdx", real_id, claimed) == ("authentic_mismatch", b"")
    assert match("snp", APP_ID, APP_ID) == ("authentic_match", b"")


def test_real_sev_launch_digests():
    entries = real_registry("sev.json")

    def match(raw):
        return matching.match_measurements(
            snp.parse(raw).measurements, entries, compose("sev_small")
        )

    found = match(real_raw("secretvm/sev_small_report.b64"))
    assert (found.result, describe(found.image)) == ("authentic_match", "prod, v0.0.25")
    one, two = islice(measure.launch_digests(found.image, compose("sev_small")), 2)
    assert (one[:16], two[:16]) == ("4f2f8168a6e12c41", "b2881de89557e063")
    assert match(real_raw("secretvm/sev_other_report.b64")).result == "authentic_mismatch"
    assert match(real_snp().raw).result == "not_authentic"


def test_sev_hints_decide_no_match_and_any_vcpu_count_does():
    dev, prod = image("snp", dev=True), image("snp")
    digests = list(measure.launch_digests(dev, digest(COMPOSE)))
    disguised = replace(machine("snp").measurements, launch_digest=digests[15])
    assert matching.match_measurements(disguised, [prod, dev], digest(COMPOSE)).image == dev


def test_a_gpu_images_extra_command_line_is_measured(monkeypatch):
    gpu = next(each for each in real_registry("sev.json") if each.vm_type == "gpu_prod")
    hashed = []
    monkeypatch.setattr(measure, "sha256", lambda data: hashed.append(data) or sha256(data))
    next(measure.launch_digests(gpu, "c" * 64))
    assert hashed == [
        b"console=ttyS0 loglevel=7 pci=realloc,nocrs docker_compose_hash=%b rootfs_hash=%b\0"
        % (b"c" * 64, gpu.rootfs_hash.encode())
    ]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_dev_image_with_the_right_compose_file(platform):
    prod, dev = image(platform), image(platform, dev=True)
    relabelled = msgspec.structs.replace(dev, vm_type="prod")
    for images in ([prod, dev], [dev, prod], [relabelled, dev]):
        with pytest.raises(VerificationError, match="dev image"):
            matching.require(machine(platform, image=dev), images, digest(COMPOSE), b"", "release")
    assert matching.require(machine(platform), [dev, prod], digest(COMPOSE), b"", "release") == prod


def test_which_kinds_are_production():
    images = real_registry("tdx.csv") + real_registry("sev.json")
    kinds = {each.vm_type for each in images if is_production(each)}
    assert kinds == {"prod", "prod-gcp", "gpu_prod"}
    for kind in ("preprod", "prod-dev", "test"):
        assert not is_production(msgspec.structs.replace(images[0], vm_type=kind))


@pytest.mark.parametrize("platform", PLATFORMS)
def test_no_registry_is_no_match(platform):
    for images in ([], [image(other) for other in PLATFORMS if other != platform]):
        with pytest.raises(VerificationError, match="not_authentic"):
            matching.require(machine(platform), images, digest(COMPOSE), b"", "release")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_compose_bytes_are_never_normalised(platform):
    for changed in (COMPOSE.replace(b"\n", b"\r\n"), COMPOSE[:-1], codecs.BOM_UTF8 + COMPOSE):
        (candidate,) = matching.compose_candidates(changed)
        found = matching.match(machine(platform), [image(platform)], digest(candidate))
        assert found.result == "authentic_mismatch"


PIECES = ["<pre>", "</pre>", "&amp;", "&lt;", "&#8203;", "\u200b", "\r\n", " ", "'", '"', "é", ";"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_the_page_gives_back_the_very_bytes(file):
    assert matching.compose_candidates(page(file)) == (page(file), file.encode())


def test_a_file_with_markup_in_a_comment_is_no_page():
    file = b"services: {}\n# <pre>services: {other: {}}&#8203;</pre>\n"
    assert matching.compose_candidates(file) == (file,)


def test_the_real_registries():
    rows, entries = real_registry("tdx.csv"), real_registry("sev.json")
    assert (len(rows), len(entries)) == (109, 22)
    (padded,) = [r for r in rows if describe(r) == "4xlarge_256GB_gpu, prod, v0.0.25"]
    assert f", {padded.rootfs_data}".encode() in real("secretvm/registry_tdx.csv")


ROW = msgspec.structs.asdict(image("tdx"))
CSV = f"{','.join(ROW)},host_id\n{','.join(ROW.values())},00\n"
ENTRY = msgspec.to_builtins(image("snp", gpu=True)) | {"vcpu_type": "EPYC"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        "\n" + CSV.replace("\n", "\n,,,\n\n"),
        CSV.replace(",", " , "),
        CSV.replace(ROW["mrtd"], f'"{ROW["mrtd"].upper()}"').replace("mrtd", "MRTD"),
        f"{','.join(reversed(ROW))}\n{','.join(reversed(ROW.values()))}",
    ],
)
def test_a_registry_as_people_save_it(text):
    assert registry.parse(text.encode(), "tdx.csv") == (image("tdx"),)


def test_a_json_registry():
    data = codecs.BOM_UTF8 + json.dumps([ENTRY], indent=2).encode()
    assert registry.parse(data, "sev.json") == (image("snp", gpu=True),)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "lists no image"),
        (b"[]", "lists no image"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (CSV.replace(",", ";").encode(), "line 1: .*separated by commas"),
        (CSV.replace("host_id", "mrtd").encode(), "columns once.*: mrtd"),
        (CSV.replace(ROW["rtmr1"], "abc").encode(), "line 2: .*rtmr1"),
        (CSV[:-80].encode(), "line 2: Expected 96 hex digits in lower case - at `rtmr2`"),
        (CSV.replace("prod", "\x1b[2J").encode(), "line 2: .*vm_type"),
        (b"a" * 200_000, "not a SecretVM registry"),
        (b"[" * 200_000, "not a SecretVM registry"),
        (json.dumps([ENTRY, ENTRY | {"ovmf_hash": 1}]).encode(), "entry 2: .*ovmf_hash"),
        (json.dumps([ENTRY | {"vcpu_type": "EPYC-Genoa"}]).encode(), "entry 1: .*vcpu_type"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_registry_is_named_with_its_place(data, reason):
    with pytest.raises(ConfigError, match=f"^file: .*{reason}"):
        registry.parse(data, "file")
